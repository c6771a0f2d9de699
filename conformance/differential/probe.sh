# Prints one "NAME=VALUE" line for each property that this process can see, then "end=".
# It runs in busybox's sh. normalize.py removes the values that depend on the host.
# shellcheck shell=dash disable=SC2046,SC2231 # word splitting joins lines; $$ has no spaces

print_property() { name=$1; shift; echo "$name=$*"; }

read -r _ _ _ parent group session terminal foreground _ </proc/$$/stat
print_property process.is_pid_1 $(($$ == 1))
print_property process.parent "$parent"
print_property process.leads_group $((group == $$))
print_property process.leads_session $((session == $$))
print_property process.has_terminal $((terminal != 0))
print_property process.is_foreground $((foreground == $$))
print_property process.umask "$(umask)"
print_property process.directory "$PWD"
print_property process.hostname "$(hostname)"
print_property process.nice "$(cut -d ' ' -f 19 /proc/$$/stat)"
print_property process.oom_score_adj "$(cat /proc/$$/oom_score_adj)"
# The shell has handlers of its own, so read the status of a child.
grep -E '^([UG]id|Groups|Sig(Blk|Ign)|Cap...|NoNewPrivs|Seccomp):' /proc/self/status |
  sed -E 's/^/status./; s/:\s*/=/'
sed -nE 's/^Max (.{21}) (\S+) +(\S+).*/limit.\1=\2 \3/p' /proc/$$/limits
tr '\0' '\n' </proc/$$/environ | sed 's/^/env./'

for path in /proc/$$/fd/*; do
  [ -e "$path" ] || continue # the descriptor that listed the directory
  stat -L -c "fd.${path##*/}.type=%F
fd.${path##*/}.mode=%a
fd.${path##*/}.owner=%u:%g" "$path"
  sed -n "s/^flags:\s*/fd.${path##*/}.flags=/p" "/proc/$$/fdinfo/${path##*/}"
done
if [ -t 1 ]; then
  print_property terminal.settings "$(stty -g </proc/$$/fd/1 | cut -d : -f 1-4)"
  print_property terminal.size "$(stty size </proc/$$/fd/1 2>/dev/null)"
fi

awk '{
  for (i = 7; $i != "-"; i++) tags = tags " " $i
  print "mount." $5 "=" $(i + 1) " " $6 " " $(i + 3) tags; tags = ""
}' /proc/$$/mountinfo
for path in /dev/* /etc/*; do
  if [ -L "$path" ]; then print_property "file.$path" link "$(readlink "$path")"; fi
done
find / /dev/* /etc /etc/* /run /run/* /tmp /work /volume* -maxdepth 0 ! -type l \
  -exec stat -c 'file.%n=%F %a %u:%g %t:%T' {} + 2>/dev/null
for name in hostname resolv.conf passwd group; do print_property "content./etc/$name" $(cat /etc/$name); done
for name in ip_unprivileged_port_start ping_group_range; do
  print_property "sysctl.$name" $(cat /proc/sys/net/ipv4/$name)
done
print_property end
