- id: isolayer-build-check
  name: generated models are current
  description: Fails if a spec file would now build other files. Name the spec files in `args`.
  entry: isolayer build --check
  language: python
  # A spec's imports and the generated files matter too, whichever of them the commit changes.
  pass_filenames: false
  always_run: true
