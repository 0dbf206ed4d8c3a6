# shellcheck shell=bash
# Sourced by the rigs that need Debian's packages.

# need PACKAGE...    Installs those that are missing, which takes root.
need() {
    local package
    for package in "$@"; do
        if [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            apt-get update --quiet
            DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@"
            return
        fi
    done
}
