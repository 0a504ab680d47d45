# bash reads this file through BASH_ENV, before each script that a command runs.
#
# A script that activates an environment moves the shims out of the way, and if it also replaces PYTHONPATH, nothing
# would lead to Muster. So in a script that mentions PYTHONPATH, a DEBUG trap puts the hook back before each command.
# No shell option changes, and `$?`, `$_` and PIPESTATUS keep their values.

if [[ -f ${MUSTER_USERS_BASH_ENV-} ]]; then source "$MUSTER_USERS_BASH_ENV"; fi

{
  __muster_keep_hook() {
    local boot=$MUSTER_TASK_PATH/muster/rank/takeover/boot
    if [[ :${PYTHONPATH-}: != *:"$boot":* && :${PYTHONPATH-}: != *:"$boot/":* ]]; then
      if [[ ${PYTHONPATH-} ]]; then export PYTHONPATH=$boot:$PYTHONPATH; else export PYTHONPATH=$boot/; fi
    fi
    # An assignment for one command, as in `PYTHONPATH=. torchrun`, comes after this trap. Only a shim can undo it.
    if [[ $BASH_COMMAND == *PYTHONPATH=*' '* && $BASH_COMMAND != 'export '* && $PATH != "$MUSTER_TASK/bin":* ]]; then
      PATH=$MUSTER_TASK/bin:$PATH
    fi
  }

  if [[ -z ${BASH_EXECUTION_STRING+set} && -f $0 && -d ${MUSTER_TASK-} && ${MUSTER_TASK_PATH-} ]]; then
    IFS= read -r -d '' -n 1000000 __muster_script <"$0" || true
    if [[ $__muster_script == *PYTHONPATH* ]]; then trap '{ __muster_keep_hook "$_"; } 2>/dev/null' DEBUG; fi
    unset __muster_script
  fi
} 2>/dev/null
