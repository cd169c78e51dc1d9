// The page's style sheet.
#pragma once

namespace halfstep::cli::report {

inline constexpr const char* kStyle = R"css(
:root { color-scheme: dark; --dim: #8f9bb3; --rule: #232b3d; }
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1200px; padding: 20px 24px 32px; background: #0c101a;
  color: #e8ecf5; font: 13px/1.4 system-ui, "Segoe UI", Roboto, "Liberation Sans", sans-serif;
  overflow-wrap: anywhere; }
header { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 14px; margin-bottom: 14px; }
h1 { margin: 0; font-size: 22px; }
h1 span { color: #5eead4; margin-right: 6px; }
h2 { margin: 0 0 6px; font-size: 14px; }
h2 small { margin-left: 8px; font-size: 12px; font-weight: 400; }
small, header p, footer, th, li { color: var(--dim); }
header p { margin: 0; }
.key { margin-left: auto; }
.key span { margin-left: 14px; }
i { font-style: normal; color: var(--tone); }
.row { display: flex; flex-wrap: wrap; gap: 12px; margin-bottom: 12px; }
.thirds { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); }
section { flex: 1 1 340px; min-width: 0; padding: 12px 16px; background: #141a28;
  border: 1px solid var(--rule); border-radius: 10px; }
.tile { flex-basis: 150px; padding: 10px 16px; }
.tile b { display: block; font-size: 23px; line-height: 1.25; color: var(--tone, inherit); }
.tile small { font-size: 12px; }
.error { --tone: #ff5c5c; } .mismatch { --tone: #f0abfc; } .slow { --tone: #fb923c; }
.spike { --tone: #fcd34d; } .non_finite { --tone: #fb7196; } .warning { --tone: #bef264; }
.resume { --tone: #a9b6d0; } .good { --tone: #5eead4; }
svg { display: block; width: 100%; }
text { font-size: 11px; fill: var(--dim); }
.mid { text-anchor: middle; } .end { text-anchor: end; }
.name, code { font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; }
.name { font-size: 10px; }
.bad { fill: #fb7196; font-size: 13px; }
.grid { stroke: var(--rule); } .base { stroke: #3a455e; }
.line, .band, .dot { stroke: currentColor; stroke-linejoin: round; stroke-linecap: round; }
.line { fill: none; stroke-width: 1.5; }
.band { fill: currentColor; fill-opacity: .25; stroke-opacity: .45; }
.dot { stroke-width: 5; }
.strip { fill: transparent; } .strip:hover { fill: #ffffff14; }
.marks text { fill: var(--tone); cursor: default; }
.marks path { stroke: var(--tone); stroke-opacity: .35; stroke-dasharray: 2 3; }
.maps { flex: 2 1 730px; }
.maps h2 { display: inline-block; margin-right: 12px; }
.maps input { position: absolute; opacity: 0; }
.maps label { display: inline-block; padding: 2px 10px; border-radius: 12px; font-size: 12px;
  color: var(--dim); cursor: pointer; }
.maps :checked + label { background: #2b3550; color: #fff; }
.maps :focus-visible + label { outline: 2px solid #5eead4; }
.maps div { display: none; overflow-x: auto; }
.maps svg { min-width: 640px; }
#t0:checked ~ #m0, #t1:checked ~ #m1, #t2:checked ~ #m2, #t3:checked ~ #m3 { display: block; }
.finding { margin-top: 9px; padding-left: 10px; border-left: 2px solid var(--tone); }
.finding b { font-weight: 600; font-size: 12.5px; }
ul { margin: 0; padding: 0; list-style: none; font-size: 12px; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th { font-weight: 400; text-align: left; }
td, th { padding: 4px 14px 4px 0; }
.ruled td { border-top: 1px solid var(--rule); vertical-align: top; }
.tight { width: 1%; white-space: nowrap; }
.bars + table { margin-top: 10px; }
td small { white-space: nowrap; }
.bar { display: flex; min-width: 80px; height: 12px; }
.bar span { background: var(--tone); border-radius: 2px; }
.compute { --tone: #7aa7ff; } .waiting { --tone: #4a5674; }
)css";

}  // namespace halfstep::cli::report
