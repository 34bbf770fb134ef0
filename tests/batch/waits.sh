# shellcheck shell=sh
# Conditions that the scripts of the tests on real batch systems wait for. The test limits the time.

# Waits until COUNT lines of FILE end in WORD, after a host's name.
seen() { until [ "$(grep -scx "n[0-9] $3" "$2")" -ge "$1" ] 2>/dev/null; do sleep 0.1; done; }

# Waits until COUNT ranks that run listener.py are stopped.
stopped() { until [ "$(pgrep --count --runstates T --full '^python3 listener.py')" = "$1" ]; do sleep 0.1; done; }
