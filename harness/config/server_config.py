"""Reads the `--config` file of a server's command, into which advice and a tuning's settings must be merged."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from harness.analysis.runfolder.command import EngineCommand, config_words
from harness.analysis.runfolder.engines import read_command


def with_config_file(words: Sequence[str]) -> EngineCommand:
    """A file that cannot be read stays unknown. It may be in the server's container, and else the server reports it."""
    command = read_command(words)
    if not command.config_file or not Path(command.config_file).is_file():  # reading a pipe would empty it
        return command
    try:
        config = yaml.safe_load(Path(command.config_file).read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return command
    return read_command(words, config_words(config)) if isinstance(config, dict) else command
