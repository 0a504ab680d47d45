# bash reads this file through BASH_ENV, before each script that a command or a task runs.
#
# Muster's hook is an entry on PYTHONPATH. A script may replace PYTHONPATH, which would lose the hook. It may also read
# it, as in `${PYTHONPATH:-lib}` or `cd $PYTHONPATH`, and must then get its own value. So a DEBUG trap takes the entry
# out before a command that reads PYTHONPATH, and puts it back before any other.
# `$?`, `$_`, PIPESTATUS and BASH_REMATCH keep their values.

{
  __muster_boot=${MUSTER_TASK_PATH-}/muster/rank/takeover/boot

  # `rank/takeover/env_vars.py` explains the entry's two spellings.
  __muster_add_hook() {
    case ${PYTHONPATH-} in
      "$__muster_boot" | "$__muster_boot":* | "$__muster_boot/" | "$__muster_boot/":*) ;;
      '') export PYTHONPATH="$__muster_boot/" ;;
      *) export PYTHONPATH="$__muster_boot:$PYTHONPATH" ;;
    esac
  }

  __muster_remove_hook() {
    [[ ${PYTHONPATH-} == *"$__muster_boot"* ]] || return 0
    local path=:$PYTHONPATH:
    while [[ $path == *":$__muster_boot:"* ]]; do path=${path/":$__muster_boot:"/:}; done
    while [[ $path == *":$__muster_boot/:"* ]]; do path=${path/":$__muster_boot/:"/::}; done
    path=${path#:}
    export PYTHONPATH="${path%:}" || return
    # The variable may have been empty and not unset, and under `set -u` reading an unset one would end the script.
    [[ $PYTHONPATH || ($- == *u* && $BASH_COMMAND != *'{PYTHONPATH'[-+=]*) ]] || unset PYTHONPATH
  }

  # An assignment for one command, as in `PYTHONPATH=. torchrun`, comes after the trap, so only a shim can add the
  # hook. The program may have none yet, if it belongs to an environment that the script has activated.
  __muster_shim_program() (
    word='("[^"]*"|'\''[^'\'']*'\''|\$\([^)]*\)|[^ "'\''])*'
    pattern="^(([A-Za-z_][A-Za-z0-9_]*=$word|exec|env) +)+([A-Za-z0-9][A-Za-z0-9_.-]*)( |\$)"
    [[ $1 =~ $pattern ]] && name=${BASH_REMATCH[4]} || exit
    # Shells and env get no shim: they `exec` their own name, which a shim takes for a loop. What they run has shims.
    [[ $name != env && $name != *sh && $(type -t "$name") == file ]] &&
      builtin command -p ln -s "$MUSTER_TASK/shim" "$MUSTER_TASK/bin/$name"
  )

  __muster_prepare_command() {
    local reads=$BASH_COMMAND join shims=${MUSTER_TASK-}/bin
    if [[ ${__muster_moved_shims-} ]]; then PATH=${PATH#"$shims":} __muster_moved_shims=; fi
    [[ $reads == *PYTHONPATH* ]] || { __muster_add_hook; return; }
    # A list that only gains entries may keep the hook, which then also reaches a program that is run by its full path.
    if [[ $reads == *PYTHONPATH=* && $reads != *'PYTHONPATH:+'* ]]; then
      for join in '$PYTHONPATH' '${PYTHONPATH}' '${PYTHONPATH:-}'; do
        reads=${reads//":$join"/}
        reads=${reads//"$join:"/}
      done
    fi
    if [[ ${reads//PYTHONPATH=/} == *PYTHONPATH* ]]; then __muster_remove_hook; else __muster_add_hook; fi
    [[ $BASH_COMMAND == *' '* && $BASH_COMMAND != 'export '* && ${MUSTER_TASK-} && -d $shims ]] || return
    [[ $BASH_COMMAND != *PYTHONPATH=* ]] || __muster_shim_program "$BASH_COMMAND"
    [[ $PATH == "$shims":* ]] || PATH=$shims:$PATH __muster_moved_shims=1
  }

  # Under `set -e`, assigning to a variable that the script has made read-only would end it, even on the left of `||`.
  __muster_keep_hook() {
    local options=$-
    set +e
    __muster_prepare_command || :
    [[ $options != *e* ]] || set -e
  }

  # Functions, subshells and sourced files inherit the trap only under `set -T`. That option is off wherever the script
  # could tell: while it reads its options, and once it has a DEBUG or RETURN trap, which would be inherited too.
  __muster_on_command() {
    [[ ! $__muster_traces ]] || case $BASH_COMMAND in
      'trap '*DEBUG* | 'trap '*RETURN*) set +T && __muster_traces= ;;
      'set -'*T* | 'set '*functrace*) [[ $BASH_COMMAND == 'set --'* ]] || { set +T && __muster_traces=; } ;;
      *'$-'* | *'${-'* | *SHELLOPTS* | 'set '[-+]o) set +T ;;
      *) set -T ;;
    esac
    __muster_keep_hook
  }
} 2>/dev/null

if [[ -f ${MUSTER_USERS_BASH_ENV-} ]]; then
  { __muster_remove_hook; } 2>/dev/null
  source "$MUSTER_USERS_BASH_ENV"
fi

{
  [[ ! ${MUSTER_TASK_PATH-} ]] || __muster_add_hook
  __muster_text=${BASH_EXECUTION_STRING-}
  if [[ ! $__muster_text && -f $0 ]]; then IFS= read -r -d '' -n 1000000 __muster_text <"$0" || true; fi
  # Only a script that mentions PYTHONPATH, or sources a file that might, gets the trap, since it slows every command.
  [[ ! ${MUSTER_TASK_PATH-} ]] || case " $__muster_text" in
    *PYTHONPATH* | *[[:space:]\;]source[[:blank:]]* | *[[:space:]\;].[[:blank:]]*)
      if [[ $- == *T* ]]; then __muster_traces=; else __muster_traces=1; fi
      trap '{ __muster_on_command "$_"; } 2>/dev/null' DEBUG
      ;;
  esac
  unset __muster_text
} 2>/dev/null
