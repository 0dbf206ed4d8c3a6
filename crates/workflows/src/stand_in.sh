#!/bin/sh
# Hands this command to the supervisor, which alone starts jobs. Every sandbox lets files through.
request=$(mktemp "${0%/*}/../requests/XXXXXXXXXX") || exit
env -0 >"$request.env"
ask() {
    printf '%s\0' "${0##*/}" "$(pwd -P)" "$@" >"$request"
    mv "$request" "$request.ask"
    until [ -e "$request.status" ]; do
        [ -d "${request%/*}" ] || exit
        sleep 0.05
    done
    status=$(cat "$request.status")
    rm "$request.status"
}
ask "$@"
if [ "$status" = input ]; then
    cat >"$request.in"
    ask "$@"
fi
cat "$request.out"
cat "$request.err" >&2
rm -f "$request".*
exit "$status"
