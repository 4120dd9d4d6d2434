--- The style sheets. A variant has a colour, a dash pattern and a mark, so that none rests on colour alone.
local style = {}

--- Grey for the first variant, and then Okabe and Ito's hues, which stay apart under the common colour blindnesses.
local COLOURS = {
  light = { "#3d4451", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#dd9a00", "#45a9e2" },
  dark = { "#dfe3ea", "#3d8fe0", "#f07030", "#1fbf92", "#dd8fbb", "#eec643", "#8fd4fa" },
}
local DASHES = { "none", "7 5", "1 5" }

local PLOT = [[
svg svg,.plot,.swatch{overflow:visible}
svg .lines{overflow:hidden}
text{fill:var(--muted);font:12px system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif;text-anchor:middle}
text.end{text-anchor:end}text.start{text-anchor:start}
.grid{stroke:var(--grid)}.rule{stroke:var(--rule)}.grid,.rule{shape-rendering:crispEdges}
.target{stroke:var(--muted);stroke-dasharray:2 4}
.line,.spike,.sign{fill:none;stroke:var(--c);stroke-linecap:round;stroke-linejoin:round}
.line,.spike{vector-effect:non-scaling-stroke}
.line{stroke-width:1.8;stroke-dasharray:var(--dash)}.spike{stroke-opacity:.6}.sign{stroke-width:2}
.bar{fill:none;stroke:var(--c);stroke-width:1.5;vector-effect:non-scaling-stroke}.level{stroke-dasharray:6 5}
.front{fill:none;stroke:var(--rule);stroke-width:1.5;stroke-dasharray:5 5;vector-effect:non-scaling-stroke}
.beaten{fill:var(--rule);fill-opacity:.12}
text.label{fill:var(--ink);font-size:13px}
.band{fill:var(--c);fill-opacity:.17}
.mark{fill:var(--c);stroke:var(--card);stroke-width:2;paint-order:stroke}
]]

local PAGE = [[
:root{color-scheme:light dark;--page:#f5f6f8;--card:#fff;--ink:#171b22;--muted:#5b6472;--grid:#eaecf0;--rule:#b4bbc6;
--edge:#e0e3e9;--warn:#9a4a00}
@media(prefers-color-scheme:dark){:root{--page:#0f1217;--card:#181c23;--ink:#e8ebf0;--muted:#9aa4b2;--grid:#262c36;
--rule:#4b5462;--edge:#2a303b;--warn:#f2b273}}
*{box-sizing:border-box}
body{margin:0;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif}
main{max-width:1240px;margin:auto;padding:36px 24px 48px}
h1,h2,h3,p,figure,dl,dd{margin:0}
h1,h3,code,.remark,.facts{overflow-wrap:anywhere}
h1{font-size:28px;line-height:1.25;letter-spacing:-.02em}
h2{font-size:18px;margin:32px 0 12px}h3{display:inline;font-size:15px;margin-right:6px}
code{font:13px/1.45 ui-monospace,"SF Mono",Menlo,Consolas,"DejaVu Sans Mono",monospace;unicode-bidi:isolate}
.brand{font-size:13px;font-weight:600;color:var(--muted)}
.facts,.aside,dd,small{color:var(--muted)}.facts{margin-top:4px}
.lede{font-size:17px;margin:18px 0 20px}.lede code{font-size:15px;font-weight:600}
.card{background:var(--card);border:1px solid var(--edge);border-radius:10px}
.card:has(table){overflow-x:auto}.card:has(table)+.card{margin-top:12px}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:10px 16px;text-align:right;vertical-align:top;white-space:nowrap}
thead th{font-size:13px;color:var(--muted);font-weight:600;white-space:normal;vertical-align:bottom}
thead th::first-letter,td[data-title]::before{text-transform:uppercase}
th:first-child{text-align:left;white-space:normal}
tbody th{font-weight:400;width:32%}tbody tr{border-top:1px solid var(--edge)}
small{font-size:12px;font-weight:400}td small{display:block}td i{font-style:normal}
.name{display:flex;gap:10px}.swatch{flex:none;margin-top:4px}
.remark{color:var(--warn);font-size:13px;margin:2px 0 0 44px}
.aside{font-size:13px;margin-top:10px}.common{display:block;color:var(--warn);overflow-wrap:anywhere}
.legend{display:flex;flex-wrap:wrap;gap:2px 20px;margin-top:24px;padding:10px 16px}
.legend label{display:flex;gap:8px;cursor:pointer;padding:2px 0;min-width:0}
.legend input{position:absolute;opacity:0}
.legend label:has(:focus-visible){outline:2px solid var(--muted);border-radius:4px}
.legend label:has(input:not(:checked)){opacity:.45;text-decoration:line-through}
.key{display:flex;flex-wrap:wrap;gap:2px 20px;margin-bottom:12px}.key span{display:flex;gap:8px;min-width:0}
.plots{display:grid;grid-template-columns:repeat(2,minmax(0,1fr));gap:16px}
figure{padding:14px 26px 56px 62px}figcaption{margin:0 0 14px -46px}
.plot{display:block;width:100%;height:260px}.wide{grid-column:1/-1}.wide .plot{height:340px}
dl{display:grid;grid-template-columns:max-content 1fr;gap:8px 24px;font-size:14px}dt{font-weight:600}
@media(min-width:901px) and (min-height:640px){.legend{position:sticky;top:8px;z-index:1;max-height:25vh;overflow:auto;
box-shadow:0 2px 10px #0002}}
@media(max-width:900px){main{padding:22px 12px 32px}h1{font-size:22px}.lede{font-size:16px}
thead,.label{display:none}table,tbody{display:block}
tbody tr{display:grid;grid-template-columns:repeat(3,minmax(0,1fr));gap:8px 10px;padding:12px 14px}
tbody tr:first-child{border:0}tbody th{grid-column:1/-1;width:auto}
th,td{padding:0;text-align:left;white-space:normal;font-size:14px}td.none{display:none}
td i{display:block;height:0;overflow:hidden}
td[data-title]::before{content:attr(data-title);display:block;font-size:11px;color:var(--muted);text-transform:none}}
@media(max-width:720px){.plots,dl{grid-template-columns:minmax(0,1fr)}dl{gap:0}dd{margin-bottom:10px}
figure{padding:12px 22px 54px 54px}figcaption{margin-left:-40px}.plot{height:210px}.plot text{font-size:11px}}
@media print{figure,tr{break-inside:avoid}.legend{position:static}}
]]

---@param variant integer
---@return integer colour
---@return integer dashes
local function choices_of(variant)
  local count = #COLOURS.light
  return (variant - 1) % count + 1, math.floor((variant - 1) / count) % #DASHES + 1
end

--- The classes of what is drawn for a variant.
---@param variant integer
---@return string
function style.class(variant)
  return ("v v%d c%d d%d"):format(variant, choices_of(variant))
end

--- How a variant looks on white.
---@param variant integer
---@return string colour
---@return string dashes
function style.on_white(variant)
  local colour, dashes = choices_of(variant)
  return COLOURS.light[colour], DASHES[dashes]
end

---@param colours string[]
---@return string
local function palette(colours)
  local rules = {}
  for index, colour in ipairs(colours) do
    table.insert(rules, (".c%d{--c:%s}"):format(index, colour))
  end
  for index, dashes in ipairs(DASHES) do
    table.insert(rules, (".d%d{--dash:%s}"):format(index, dashes))
  end
  return table.concat(rules)
end

---@param variants integer
---@return string
function style.page(variants)
  local rules = { PLOT, PAGE, palette(COLOURS.light), "@media(prefers-color-scheme:dark){", palette(COLOURS.dark), "}" }
  -- The legend dims and hides lines with no script.
  for variant = 1, variants do
    local rule = "\nmain:has(#k@ :checked):has(#k@:hover) .plot .v:not(.v@){opacity:.12}"
      .. "main:has(#k@ input:not(:checked)) .plot .v@{display:none}"
    table.insert(rules, (rule:gsub("@", variant)))
  end
  return table.concat(rules)
end

return style
