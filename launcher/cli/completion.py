"""`launch completion`"""

from launcher.cli.main import SUBCOMMANDS
from launcher.cli.parsers import Parser

# bash splits words at "=", so the word is taken from the line, and the answer cut to match.
_BASH = r"""_launch() {
    local line=${COMP_LINE:0:COMP_POINT}
    [[ $line == *" -- "* ]] && return
    local word=${line##* }
    COMPREPLY=($(launch completion --word="$word"))
    [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _launch launch"""


def main(arguments: list[str]) -> int:
    parser = Parser("completion")
    parser.add_argument("shell", nargs="?", choices=["bash", "zsh"], default="bash")
    parser.add_argument("--word", help="print what this word can become")
    options = parser.parse_args(arguments)
    if options.word is None:
        if options.shell == "zsh":
            print("autoload -U +X bashcompinit && bashcompinit")
        print(_BASH)
        return 0

    from launcher.registry import installed

    registry, word = installed(), options.word
    words = [
        *SUBCOMMANDS,
        "+recipe=",
        *(f"{key}=" for key in (*registry.providers, *registry.config_keys())),
    ]
    if word.startswith("+recipe="):
        from launcher.config.sources import recipes

        words = [f"+recipe={name}" for name in recipes(registry)]
    elif "=" in word:
        words = [f"{each.group}={each.name}" for each in registry.all()]
    print("\n".join(sorted(each for each in words if each.startswith(word))))
    return 0
