# Sourced in front of a task's `setup` or `run`. Arguments: a private directory, and for each line of a pipeline
# whose status the script does not test, `LINE:FIRST`, where FIRST is the line on which its statement starts.
#
# A failed command ends the script, as under `set -e`, but only one command later, when it is known whether the
# script reads `$?`. No shell option changes, so every condition and every `$?` has the value that it would have had.
# Only the task's own lines are checked, not the code that it sources, such as conda's functions.

export MUSTER_TASK=$1
__muster_pipelines=()
for __muster_line in $2; do __muster_pipelines[${__muster_line%:*}]=${__muster_line#*:}; done
__muster_script=${BASH_SOURCE[1]}
__muster_shell=$BASHPID
__muster_command= __muster_line=0 __muster_failure= __muster_seen= __muster_ignore= __muster_lenient= __muster_job=
__muster_jobs=()

# The interception in `takeover/` takes over a launcher that is installed. These functions also serve a host that has
# none, and they win over PATH, so they hold whatever a script does to PATH and PYTHONPATH.
muster() {
  PYTHON_EXEC=${PYTHON_EXEC:-$(PATH=${PATH//"$MUSTER_TASK/bin:"/}; type -P python || type -P python3)} \
    "$MUSTER_TASK_PYTHON" -I -c \
    'import sys; sys.path.insert(0, sys.argv.pop(1)); from muster.cli import main; sys.exit(main())' \
    "$MUSTER_TASK_PATH" "$@"
}
torchrun() { muster torchrun "$@"; }
deepspeed() { muster deepspeed "$@"; }
command() {
  case ${1-} in
    torchrun | deepspeed) MUSTER_ORIGINAL_LAUNCHER=1 builtin command "$@" ;;
    *) builtin command "$@" ;;
  esac
}
export -f muster torchrun deepspeed command

# A bare `wait` returns 0 whatever became of the jobs. One that was killed on purpose has not failed.
wait() {
  local job code status=0
  if (($#)); then
    for job; do unset "__muster_jobs[${job//[!0-9]/0}]"; done
    builtin wait "$@"
    return
  fi
  for job in "${!__muster_jobs[@]}"; do
    code=0
    builtin wait "$job" 2>/dev/null || code=$?
    case $code in 0 | 127 | 130 | 141 | 143) ;; *) status=$code ;; esac
  done
  __muster_jobs=()
  builtin wait
  return "$status"
}

# The script's own ERR trap runs after ours, and sees the same `$?`.
trap() {
  builtin trap "$@" || return
  [[ $1 != -- ]] || shift
  [[ " ${*:2} " != *" ERR "* ]] || builtin trap "$__muster_err && :; ${1#-}" ERR
}

# `[ "$RANK" = 0 ] && train` as the last line is no failure on the other hosts.
__muster_end() {
  local status=$?
  case $__muster_command in '['* | 'test '* | '(('* | 'let '* | 'read '*) return 0 ;; esac
  return "$status"
}

__muster_record() { echo "$1 $2" >>"$MUSTER_TASK/failed"; }

# Arguments: the status, the line, the file, and PIPESTATUS as one word.
__muster_on_error() {
  # These give 1 for a value of 0, or at the end of their input.
  case $BASH_COMMAND in '(('*++* | '(('*--* | '(('*[-+]=* | 'let '* | 'read '*) return "$1" ;; esac
  if [[ $3 == "$__muster_script" && ! $__muster_ignore$__muster_failure$__muster_lenient ]]; then
    [[ $1 == 141 && $4 == *' '* ]] || __muster_failure="$1 $2"
  fi
  return "$1"
}

# Looks for a failure on the left of the pipeline that has just ended. Arguments: PIPESTATUS as one word, and the line
# that is about to run. This also runs between the parts of a pipeline, while PIPESTATUS is still the previous one's.
__muster_review() {
  local code IFS=' ' statement=${__muster_pipelines[__muster_line]-}
  [[ $statement && ! $__muster_failure$__muster_lenient && $1 == *' 0' ]] || return 0
  [[ $1 != "$__muster_seen" || ${__muster_pipelines[$2]-} != "$statement" ]] || return 0
  for code in $1; do
    if ((code != 0 && code != 141)); then __muster_failure="$code $statement"; fi
  done
}

__muster_fail() {
  local status=${__muster_failure% *}
  __muster_record "$status" "${__muster_failure#* }"
  __muster_ignore=1
  exit "$status"
}

# Arguments: the line, the file, `$?`, `$!`, PIPESTATUS as one word, and `$_`, which is thereby kept.
__muster_before_command() {
  [[ ! ${__muster_boot-} ]] || __muster_keep_hook # this trap replaces the one in `takeover/keep_hook.bash`
  [[ $2 == "$__muster_script" && ! $__muster_ignore ]] || return 0
  if [[ $BASHPID != "$__muster_shell" ]]; then
    __muster_shell=$BASHPID
    # A failure inside `$(...)` is left to the command around it.
    local breaks=${__muster_command//[!$'\n']/}
    if [[ $__muster_command == *'$('*"${BASH_COMMAND%% *}"* || $__muster_command == *'`'*"${BASH_COMMAND%% *}"* ]] &&
      (($1 <= __muster_line + ${#breaks})); then
      __muster_ignore=1
      return 0
    fi
    builtin trap '{ __muster_on_exit "$?" "${PIPESTATUS[*]}"; } 2>/dev/null' EXIT
  fi
  # bash runs this trap for the commands of other traps too, under the name of the command before.
  [[ $BASH_COMMAND != "$__muster_command" || $3 == 0 || $__muster_failure ]] || return 0
  if [[ $4 == "$__muster_job" ]]; then __muster_review "$5" "$1"; else __muster_job=$4 __muster_jobs[$4]=1; fi
  __muster_seen=$5

  case $BASH_COMMAND in
    *PIPESTATUS*) __muster_failure= ;;
    *'$?'* | *'${?'*) (($3 == 0)) || __muster_failure= ;; # after `false | tee log` it is 0, and tells nothing
    return | "$__muster_command") __muster_command=$BASH_COMMAND __muster_line=$1 && return ;;
  esac
  [[ ! $__muster_failure ]] || __muster_fail
  case $BASH_COMMAND in
    'set +e'* | 'set +o errexit') __muster_lenient=1 ;;
    'set -e'* | 'set -o errexit') __muster_lenient= ;;
  esac
  [[ $BASH_COMMAND == __muster_end ]] || __muster_command=$BASH_COMMAND __muster_line=$1
}

__muster_on_exit() {
  [[ ! $__muster_ignore ]] || return 0
  [[ $__muster_command == exit* || $BASHPID == "$$" ]] || __muster_review "$2" 0
  if [[ $__muster_failure ]]; then __muster_fail; elif (($1)); then __muster_record "$1" "$__muster_line"; fi
}

set -E -T
builtin trap '{ __muster_on_exit "$?" "${PIPESTATUS[*]}"; } 2>/dev/null' EXIT
__muster_err='{ __muster_on_error "$?" "$LINENO" "${BASH_SOURCE-}" "${PIPESTATUS[*]}"; } 2>/dev/null'
builtin trap "$__muster_err && :" ERR
builtin trap '{ __muster_before_command "$LINENO" "${BASH_SOURCE-}" "$?" "${!-}" "${PIPESTATUS[*]}" "$_"; } 2>/dev/null' DEBUG
