# Turns pairs of rule and value into bubblewrap's flags, and runs the command after `--`.
# It runs where the command does, since a cluster's nodes differ in files, devices and sockets.
set -u
flags=(--ro-bind / / --dev /dev --proc /proc --unshare-pid --unshare-ipc --cap-drop ALL)
last=(--setenv PATH "$PATH")
while [[ $1 != -- ]]; do
    case $1 in
        flag) flags+=("$2") ;;
        trust) PATH=$2 ;;
        read) flags+=(--ro-bind-try "$2" "$2") ;;
        write) flags+=(--bind-try "$2" "$2") ;;
        hide)
            if [[ -d $2 ]]; then
                flags+=(--tmpfs "$2")
                # A write that seemed to work would be lost.
                [[ $2 == */tmp ]] || last+=(--remount-ro "$2")
            elif [[ -e $2 ]]; then
                flags+=(--ro-bind /dev/null "$2")
            fi
            ;;
    esac
    shift 2
done
for device in /dev/nvidia* /dev/dri /dev/kfd /dev/dxg; do
    flags+=(--dev-bind-try "$device" "$device")
done
if [[ -n ${EMELEX_TMPDIR-} ]]; then
    flags+=(--bind "$EMELEX_TMPDIR" "$EMELEX_TMPDIR" --setenv TMPDIR "$EMELEX_TMPDIR")
else
    flags+=(--setenv TMPDIR /tmp)
fi
# A read-only mount does not stop connections to a socket.
while IFS= read -r socket; do
    if [[ -S $socket ]]; then
        flags+=(--ro-bind /dev/null "$(realpath "$socket")")
    fi
done < <(awk '{ at = index($0, " /"); path = substr($0, at + 1) }
    at && path !~ /^(\/var)?\/run\// && !seen[path]++ { print path }' /proc/net/unix)
# The directory service is out of reach too, and MPI does not start for a user without a name.
if ! grep -q "^[^:]*:[^:]*:$UID:" /etc/passwd; then
    exec 8< <(cat /etc/passwd; getent passwd "$UID")
    flags+=(--ro-bind-data 8 /etc/passwd)
fi
exec bwrap "${flags[@]}" "${last[@]}" "$@"
