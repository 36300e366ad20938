"""From the command line, a YAML file or keywords to a frozen config, and back to YAML.

`layers.build` is the way in. Nothing here imports torch or a task.
"""
