"""From the command line, a YAML file or keywords to a frozen config, and back to YAML."""
