load_from:
  - python_module:
      module_name: caption_assets.defs.location
      location_name: caption_assets
