#!/usr/bin/env bash
# libFuzzer on the checkpoint's two readers: a short seeded run, or FUZZ_SECONDS of a random one.
source "$(dirname "$0")/../common.sh"

need_program clang++ clang
compiles() { echo "$1" | clang++ "${@:2}" -x c++ - -o /dev/null 2>/dev/null; }
compiles 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' -fsanitize=fuzzer,address ||
  apt_install libclang-rt-dev || skip "libFuzzer is missing (Debian package libclang-rt-dev)"
compiles '#include <nlohmann/json.hpp>' -E || apt_install nlohmann-json3-dev ||
  skip "nlohmann-json is missing (Debian package nlohmann-json3-dev)"

sources=tests/cpp/checkpoint/fuzz
out=build/fuzz
readers=(manifest header)
flags=(-std=c++20 -O1 -gline-tables-only -Iinclude -Isrc -D_GLIBCXX_ASSERTIONS
  "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)
rm -rf "$out"
mkdir -p "$out"
printf '%s\n' readers "${readers[@]}" |
  xargs -P "$JOBS" -I{} clang++ "${flags[@]}" -c "$sources/{}.cpp" -o "$out/{}.o"

length=(-seed=1 -runs=15000)
[[ -z "${FUZZ_SECONDS:-}" ]] || length=(-max_total_time="$FUZZ_SECONDS")
jobs=()
for reader in "${readers[@]}"; do
  clang++ "${flags[@]}" "$out/readers.o" "$out/$reader.o" -o "$out/$reader"
  mkdir "$out/$reader-corpus"
  "$out/$reader" "${length[@]}" -timeout=10 -malloc_limit_mb=64 -dict="$sources/words.dict" \
    -artifact_prefix="$out/$reader-" "$out/$reader-corpus" "$sources/seeds/$reader" \
    >"$out/$reader.log" 2>&1 &
  jobs+=($!)
done

status=0
for i in "${!readers[@]}"; do
  lines=1
  wait "${jobs[i]}" || status=1 lines=60
  echo "${readers[i]}: $(tail -n "$lines" "$out/${readers[i]}.log")"
done
exit "$status"
