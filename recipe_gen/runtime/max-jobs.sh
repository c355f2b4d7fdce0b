#!/usr/bin/env bash
# max-jobs.sh CPUS [GIB_PER_JOB] prints how many compilers may run at once: at most CPUS, and within
# the CPU quota and the memory limit of this process's cgroups (v1 or v2) and of those above them.
set -euo pipefail

jobs=$1
bytes_per_job=$((${2:-0} << 30))

lower_to() {
  if (($1 < jobs)); then
    jobs=$(($1 > 0 ? $1 : 1))
  fi
}

# A limit that is not set is missing, "max", -1, or a number too large to matter.
is_limit() {
  [[ $1 =~ ^[0-9]{1,18}$ ]]
}

apply_limits() {
  local group=$1 quota='' period='' file bytes
  if [[ -r ${group}/cpu.max ]]; then
    read -r quota period <"${group}/cpu.max"
  elif [[ -r ${group}/cpu.cfs_quota_us ]]; then
    quota=$(<"${group}/cpu.cfs_quota_us")
    period=$(<"${group}/cpu.cfs_period_us")
  fi
  if is_limit "${quota}"; then
    lower_to $(((quota + period - 1) / period))
  fi
  for file in memory.max memory.high memory.limit_in_bytes; do
    bytes=$(cat "${group}/${file}" 2>/dev/null) || continue
    if ((bytes_per_job > 0)) && is_limit "${bytes}"; then
      lower_to $((bytes / bytes_per_job))
    fi
  done
}

if [[ -r /proc/self/cgroup ]]; then
  while IFS=: read -r _ controllers path; do
    # In a container, only the top of the hierarchy may be there.
    while true; do
      apply_limits "/sys/fs/cgroup/${controllers}${path}"
      [[ ${path} == */* ]] || break
      path=${path%/*}
    done
  done </proc/self/cgroup
fi
echo "${jobs}"
