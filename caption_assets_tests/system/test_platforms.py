import subprocess
import sys

import pytest

WITHOUT_FCNTL = "import sys; sys.modules['fcntl'] = None\n"
API = """import caption_assets
try:
    caption_assets.CaptionProject()
except caption_assets.UsageError as error:
    sys.exit(str(error))"""


def on_windows(code, *arguments, cwd):
    command = [sys.executable, "-c", WITHOUT_FCNTL + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("words", [["run", "."], ["doctor"]])
def test_on_windows_a_command_names_wsl2(tmp_path, words):
    ran = on_windows("import caption_assets.__main__", *words, cwd=tmp_path)
    assert ran.returncode == 2 and "WSL2" in ran.stderr and "Traceback" not in ran.stderr
    assert not list(tmp_path.iterdir())


def test_on_windows_the_api_names_wsl2(tmp_path):
    ran = on_windows(API, cwd=tmp_path)
    assert "WSL2" in ran.stderr and "Traceback" not in ran.stderr
