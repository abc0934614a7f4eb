# shellcheck shell=bash
# Counts checks and tests across scripts. The outermost script prints the total.

if [[ -z ${SHARDPLAN_RESULTS-} ]]; then
    SHARDPLAN_RESULTS=$(mktemp -d)
    export SHARDPLAN_RESULTS
    OWNS_RESULTS=true
    trap 'rm -rf "$SHARDPLAN_RESULTS"' EXIT
else
    OWNS_RESULTS=false
fi

# record NAME PASSED FAILED SKIPPED
record() {
    echo "$2 $3 $4 $1" >>"$SHARDPLAN_RESULTS/counts"
    say "$1: $( (($3)) && echo FAILED || echo ok) at $SECONDS s"
}

# check NAME COMMAND...: counts as one test.
check() {
    if "${@:2}"; then record "$1" 1 0 0; else record "$1" 0 1 0; fi
}

count_tags() {
    grep -soE "<($1)[ >/]" "$2" | wc -l
}

# suite NAME REPORT COMMAND...: counts the tests in the JUnit report that the command writes.
# It also fails if the command does, or if no test ran.
suite() {
    local status=0 all failed skipped
    rm -f "$2"
    "${@:3}" || status=$?
    all=$(count_tags testcase "$2") || true
    failed=$(count_tags 'failure|error' "$2") || true
    skipped=$(count_tags skipped "$2") || true
    local passed=$((all > failed + skipped ? all - failed - skipped : 0))
    ((failed || (status == 0 && all))) || failed=1
    record "$1" "$passed" "$failed" "$skipped"
}

finish() {
    $OWNS_RESULTS || return 0
    awk '{ passed += $1; failed += $2; skipped += $3 }
        $2 { $1 = $2 = $3 = ""; sub(/^ +/, ""); print "FAILED: " $0 }
        END {
            if (skipped) print skipped " skipped"
            print passed " passed, " failed " failed"
            exit failed != 0
        }' "$SHARDPLAN_RESULTS/counts"
}
