"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --text: #1b2028; --dim: #5b6472; --line: #dde1e7;
  --before: #98a2b3; --after: #0f8a5f; --good: #0b6e4b; --warn: #8a5a00; --bad: #b3261e; --link: #1558c0;
  --word: #8636b8; }
@media (prefers-color-scheme: dark) {
  :root { --page: #101318; --card: #181c23; --text: #e3e7ed; --dim: #9aa4b2; --line: #2d343f; --before: #667085;
    --after: #34c38f; --good: #5fd6a8; --warn: #e8b95a; --bad: #ff8f87; --link: #82b1ff; --word: #cf9df5; }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--text); font: 15px/1.5 system-ui, sans-serif;
  overflow-wrap: anywhere; }
main { max-width: 1480px; margin: auto; padding: 24px 24px 64px; }
h1 { font-size: clamp(24px, 4vw, 36px); line-height: 1.2; margin: 4px 0 16px; }
h2 { font-size: 22px; margin: 36px 0 8px; }
h3 { font-size: 16px; margin: 0 0 8px; }
h4 { font-size: 14px; margin: 12px 0 6px; }
p { margin: 6px 0; }
section > p, article > p { max-width: 1000px; }
a { color: var(--link); text-decoration: none; }
a:hover { text-decoration: underline; }
code, pre { font-family: ui-monospace, Menlo, Consolas, monospace; font-size: 13px; }
pre { margin: 0 0 8px; padding: 10px 12px; max-height: 560px; overflow: auto; background: var(--page);
  border-radius: 6px; }
pre code { font-size: 12px; unicode-bidi: bidi-override; }
pre.prose { white-space: pre-wrap; }
.comment { color: var(--dim); } .string { color: var(--good); } .word { color: var(--word); }
pre .number { color: var(--warn); }
.dim { color: var(--dim); font-weight: normal; font-size: 13px; }
.number, .id { white-space: nowrap; text-align: right; font-variant-numeric: tabular-nums; }
header, article { background: var(--card); border: 1px solid var(--line); border-radius: 10px; padding: 16px 20px;
  margin: 12px 0; }
header { border-top: 5px solid var(--warn); }
header.faster { border-top-color: var(--after); }
header.baseline { border-top-color: var(--before); }
header.failed, header.unproven { border-top-color: var(--bad); }
header h3 { font-size: 14px; margin-top: 16px; }
.warning { border-left: 4px solid var(--warn); padding: 4px 12px; color: var(--warn); }
.speeds { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)); gap: 14px 40px; }
.pair { display: grid; grid-template-columns: max-content 1fr max-content; gap: 2px 12px; align-items: center;
  margin: 6px 0; font-size: 14px; }
.figures { display: flex; flex-wrap: wrap; gap: 10px 40px; border-top: 1px solid var(--line); margin-top: 14px;
  padding-top: 12px; }
nav { display: flex; flex-wrap: wrap; gap: 4px 24px; padding: 4px 2px; }
.bar { height: 14px; min-width: 2px; border-radius: 3px; }
.before { background: var(--before); } .after { background: var(--after); }
.swatch { display: inline-block; width: 12px; height: 12px; border-radius: 3px; margin-right: 8px; }
.dots { position: relative; height: 14px; margin: 0 5px; border: solid var(--line); border-width: 0 1px 1px; }
.dots i { position: absolute; top: 2px; width: 8px; height: 8px; margin-left: -4px; border-radius: 50%; opacity: .8; }
.group { border-top: 1px solid var(--line); margin-top: 12px; }
.launch { display: grid; grid-template-columns: minmax(0, 5fr) 6fr 76px; gap: 0 16px; align-items: center;
  padding: 3px 0; font-size: 14px; line-height: 1.3; }
.beside { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); gap: 0 20px; }
.beside > :first-child pre { max-height: 300px; }
dl { display: grid; grid-template-columns: fit-content(35%) minmax(0, 1fr); gap: 2px 20px; margin: 8px 0;
  font-size: 14px; }
dt { color: var(--dim); overflow-wrap: normal; } dd { margin: 0; }
.scroll { overflow-x: auto; margin: 6px 0; }
table { border-collapse: collapse; width: 100%; font-size: 14px; }
th, td { text-align: left; vertical-align: baseline; padding: 4px 16px 4px 0; border-bottom: 1px solid var(--line);
  overflow-wrap: break-word; }
td code { overflow-wrap: anywhere; }
th { color: var(--dim); font-weight: normal; font-size: 13px; }
summary { cursor: pointer; font-size: 14px; }
summary::marker { color: var(--dim); }
.result { padding: 3px 0 3px 18px; font-size: 14px; }
.result > summary { list-style-position: outside; }
.result table, .result .pair { max-width: 760px; }
.badge { display: inline-block; margin-right: 8px; padding: 0 8px; border: 1px solid; border-radius: 10px;
  font-size: 12px; white-space: nowrap; color: var(--dim); }
.badge.passed { color: var(--good); }
.badge.kept { color: var(--card); background: var(--good); border-color: var(--good); }
.badge.failed { color: var(--bad); }
.badge.dropped, .badge.blind, .badge.sliced { color: var(--warn); }
.legend { display: flex; flex-wrap: wrap; gap: 4px 24px; font-size: 13px; }
.tree { list-style: none; margin: 0; padding: 0; }
.tree .tree { margin-left: 24px; border-left: 2px solid var(--line); padding-left: 8px; }
@media (max-width: 800px) {
  main { padding: 8px 10px 40px; }
  header, article { padding: 12px; }
  .beside { grid-template-columns: minmax(0, 1fr); }
  .launch { grid-template-columns: minmax(0, 1fr) 76px; }
  .launch > :first-child { grid-column: 1 / -1; }
  table { font-size: 13px; }
  th, td { padding-right: 8px; }
  .tree .tree { margin-left: 6px; padding-left: 4px; }
}
"""
