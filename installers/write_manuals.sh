#!/usr/bin/env bash
# Usage: write_manuals.sh BUILD_DIRECTORY
# Generates the man pages from docs/ and the bash completion from espalier-cli --help, which keeps both in sync.
set -euo pipefail
docs_directory=$(dirname "$(realpath "$0")")/../docs
cli_path=$1/bin/espalier-cli
mkdir -p "$1/manuals"
cd "$1/manuals"

# Usage: write_man_page PROGRAM MARKDOWN_FILE SUMMARY
write_man_page() {
  {
    printf '%% %s 1\n\n## Name\n\n%s - %s\n\n## Description\n' "$1" "$1" "$3"
    sed -E -e 1d -e '/^!\[/d' -e 's/\[([^]]*)\]\([^)]*\)/\1/g' "$docs_directory/$2"
  } | go-md2man | sed "1i '\\\\\" t" | gzip -9n >"$1.1.gz"
}
write_man_page espalier gui.md "compress pretrained models and inspect the results"
write_man_page espalier-cli command-line.md "prune and quantize pretrained models"

commands=$("$cli_path" --help | sed -nE '/^Subcommands/,$ s/^  ([a-z-]+) .*/\1/p' | xargs)
{
  cat <<END
_espalier_cli() {
  local current_word=\${COMP_WORDS[COMP_CWORD]} choices=
  if ((COMP_CWORD == 1)); then
    choices="$commands --help --version"
  elif [[ \$current_word == -* ]]; then
    case \${COMP_WORDS[1]} in
END
  for command in $commands; do
    echo "      $command) choices=\"$("$cli_path" "$command" --help | grep -oP '^  (-h,)?\K--[a-z-]+' | xargs)\" ;;"
  done
  cat <<'END'
    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current_word")
}
complete -o default -F _espalier_cli espalier-cli
END
} >espalier-cli
