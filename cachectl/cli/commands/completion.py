import click

from cachectl.cli import options
from cachectl.cli.command import Command


@click.command(
    "completion",
    cls=Command,
    short_help="Print the Tab completion script for a shell.",
    examples=[
        ("bash 4.4 or later, in ~/.bashrc", 'eval "$(cachectl completion bash)"'),
        ("zsh, in ~/.zshrc after compinit", 'eval "$(cachectl completion zsh)"'),
        ("fish", "cachectl completion fish > ~/.config/fish/completions/cachectl.fish"),
    ],
)
@click.argument("shell", type=options.choice("bash", "zsh", "fish"))
def command(shell: str) -> None:
    """Print the script that completes commands, options, rules, gates, scenarios and strategies."""
    from cachectl.cli.manual.completions import script

    click.echo(script(shell), nl=False)
