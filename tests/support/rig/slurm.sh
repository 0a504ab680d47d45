#!/usr/bin/env bash
# slurm.sh up     start Slurm on the running hosts: slurmctld on n1, slurmd and 2 fake GPUs on each
# slurm.sh down   cancel the jobs and stop Slurm; the hosts stay up
#
# RIG_SLURM=PREFIX   use the Slurm that was built with --prefix=PREFIX --sysconfdir=/etc/slurm, and not the machine's
# RIG_PYXIS=FILE     load this spank_pyxis.so, which was built for that Slurm
# RIG_ENROOT=PREFIX  where the enroot that Pyxis runs is installed
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

write_config() {
  local address host
  (umask 077; head -c 128 /dev/urandom >"$rig/slurm/munge.key")
  echo 'Name=gpu File=/run/slurm/gpu[0-1]' >"$rig/slurm/gres.conf"
  # Later versions would make cgroups on the machine, and earlier ones do not know this value.
  if [[ $("${RIG_SLURM:-/usr}/sbin/slurmd" -V) =~ \ (2[4-9]|[3-9][0-9])\. ]]; then
    echo 'CgroupPlugin=disabled' >"$rig/slurm/cgroup.conf"
  fi
  [[ -z ${RIG_PYXIS-} ]] || echo "required $RIG_PYXIS" >"$rig/slurm/plugstack.conf"
  # Addresses are spelt out because each host resolves its own name to 127.0.1.1.
  {
    cat <<END
ClusterName=rig
SlurmctldHost=n1(10.77.0.1)
SlurmUser=root
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=4096
GresTypes=gpu
SlurmdParameters=config_overrides
SlurmdTimeout=15
KillWait=5
ReturnToService=2
MailProg=/bin/true
JobCompType=jobcomp/filetxt
JobCompLoc=/etc/slurm/jobs.txt
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=1
JobAcctGatherParams=OverMemoryKill
# Without slurmdbd, Slurm 23.11 starts batch jobs only by backfill.
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE PriorityTier=1
PartitionName=grace Nodes=ALL MaxTime=INFINITE PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL MaxTime=INFINITE PriorityTier=2
END
    while read -r address host; do
      echo "NodeName=$host NodeAddr=$address CPUs=4 RealMemory=16384 Gres=gpu:2"
    done <"$rig/addresses"
  } >"$rig/slurm/slurm.conf"
}

all_idle() { [[ $(inside n1 sinfo -h -t idle -o %D) == "${#hosts[@]}" ]]; }

up() {
  local host
  need_host n1 >/dev/null
  [[ ! -e $rig/slurm ]] || die "Slurm is already up in $rig"
  umask 022
  mkdir "$rig/slurm"
  write_config
  for host in "${hosts[@]}"; do
    inside "$host" bash -es "$rig/slurm" "${RIG_SLURM-}" "${RIG_ENROOT-}" <<'END'
      if [[ -n $2 ]]; then
        for program in {s{acct,alloc,batch,cancel,control,info,queue,run},../sbin/slurm{d,ctld}}; do
          mount --bind "$2/bin/$program" "/usr/bin/$program"
        done
      fi
      if [[ -n $3 ]]; then
        PATH=$3/bin:$PATH
        printf 'ENROOT_%s_PATH /mnt/local/enroot/%s\n' RUNTIME run CACHE cache DATA data >/run/enroot.conf
        mount --bind /run/enroot.conf "$3/etc/enroot/enroot.conf"
      fi
      mount --bind "$1" /etc/slurm
      mkdir -p /run/munge /run/slurm/state /run/slurm/spool
      mknod /run/slurm/gpu0 c 1 3
      mknod /run/slurm/gpu1 c 1 3
      munged --key-file=/etc/slurm/munge.key --seed-file=/run/munge/seed --log-file=/var/log/munged.log
      if [[ $HOSTNAME == n1 ]]; then slurmctld; fi
      slurmd
END
  done
  wait_for "the nodes to register" all_idle
}

down() {
  local host
  [[ -e $rig/slurm ]] || return 0
  # Jobs on a host that is cut off cannot be cancelled; hosts.sh down ends those.
  if pid_of n1 >/dev/null; then
    inside n1 timeout 15 sh -c 'scancel -u root; while squeue -h | grep -q .; do sleep 0.2; done' || true
  fi
  for host in "${hosts[@]}"; do
    stop_daemon "$host" /run/slurm/slurmctld.pid
    stop_daemon "$host" /run/slurm/slurmd.pid
    stop_daemon "$host" /run/munge/munged.pid
    inside "$host" sh -c 'umount -q /etc/slurm; rm -rf /run/slurm /run/munge'
  done
  rm -r "$rig/slurm"
}

[[ $* == up || $* == down ]] || usage
need_rig
mapfile -t hosts < <(running_hosts)
"$1"
