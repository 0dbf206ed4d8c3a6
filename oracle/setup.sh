# Sourced by the oracle scripts in .ci: installs the oracles and makes the models, once.

export EMELEX_ORACLE="${EMELEX_RIG_CACHE:-$HOME/.cache/emelex-rigs}/oracle"
venv="$EMELEX_ORACLE/venv"

if ! cmp -s oracle/requirements.txt "$venv/installed.txt"; then
    python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --requirement oracle/requirements.txt
    cp oracle/requirements.txt "$venv/installed.txt"
fi
"$venv/bin/python" oracle/real.py "$EMELEX_ORACLE"

run_rig_tests() {
    cargo test --workspace --locked --test models -- \
        --ignored --nocapture --test-threads 1 "rigs::$1"
}
