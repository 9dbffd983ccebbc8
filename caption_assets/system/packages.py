"""The optional packages, and commands that install them.

The commands name the packages and not our extras, as caption-assets is not on PyPI.
"""

from importlib import metadata

# By name: what it is for, and the command. An fsspec backend would move fsspec to its own version,
# which `datasets` may not accept.
OPTIONAL = {
    "flash-attn": (
        "attention on an Ampere or newer GPU, in place of torch's. It compiles against the "
        "installed torch, and needs the nvcc of the same CUDA",
        "pip install ninja wheel && MAX_JOBS=4 pip install flash-attn --no-build-isolation",
    ),
    "s3fs": ("s3:// sources and stores", "pip install s3fs fsspec=={fsspec}"),
    "gcsfs": ("gs:// sources and stores", "pip install gcsfs fsspec=={fsspec}"),
    "submitit": ("the Slurm launcher", "pip install 'submitit>=1.5.4,<2'"),
    "ray": ("the Ray launcher", "pip install 'ray>=2.61,<3'"),
}


def install_command(package: str) -> str:
    return OPTIONAL[package][1].format(fsspec=metadata.version("fsspec"))
