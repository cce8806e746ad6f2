# shellcheck shell=bash
# Completion for trainer and trainrun, from their own help. In zsh, run `autoload -U bashcompinit; bashcompinit` first.

_lockstep_offer() {
  # shellcheck disable=SC2207  # the words have no spaces, and zsh has no mapfile
  COMPREPLY+=($(compgen -W "$1" -- "$2"))
}

# The names under the heading of `trainer --list` that mentions the flag $2.
_lockstep_listed() { "$1" --list | sed -n "/($2):/,/^[^ ]/s/^  \([^ ]*\)  .*/\1/p"; }

# Where it offers nothing, the shell completes file names.
_lockstep_trainer() {
  local program=$1 word=${COMP_WORDS[COMP_CWORD]} flag=${COMP_WORDS[COMP_CWORD - 1]}
  COMPREPLY=()
  [[ $flag != = ]] || flag=${COMP_WORDS[COMP_CWORD - 2]}
  [[ $word != = ]] || word=
  if [[ $word == -* ]]; then
    _lockstep_offer "$("$program" --help_all | grep '^  --' | grep -o -- '--[A-Za-z0-9_]*')" "$word"
  elif [[ $flag == --experiment || $flag == --model || $flag == --task ]]; then
    _lockstep_offer "$(_lockstep_listed "$program" "$flag")" "$word"
  elif [[ $flag =~ ^--[a-z_]+$ ]]; then
    _lockstep_offer "$("$program" --help_all | sed -n "s/^  $flag <\(.*|.*\)>.*/\1/p" | tr '|' ' ')" "$word"
  fi
}

_lockstep_trainrun() {
  local word=${COMP_WORDS[COMP_CWORD]} at help
  COMPREPLY=()
  for ((at = 1; at < COMP_CWORD; at++)); do
    if [[ ${COMP_WORDS[at]} == *trainer ]]; then
      _lockstep_trainer "${COMP_WORDS[at]}"
      return
    fi
  done
  local commands="status logs checkpoint stop resize profile report"
  if [[ $word == -* ]]; then
    if [[ " $commands " == *" ${COMP_WORDS[1]} "* ]]; then help=$("$1" "${COMP_WORDS[1]}" --help); else help=$("$1" --help); fi
    _lockstep_offer "$(grep '^ *-' <<<"$help" | grep -oE -- '(^|[ ,])--?[A-Za-z][a-z-]*' | tr ',' ' ')" "$word"
  elif ((COMP_CWORD == 1)); then
    _lockstep_offer "$commands doctor trainer" "$word"
  fi
}

complete -o default -F _lockstep_trainer trainer
complete -o default -F _lockstep_trainrun trainrun
