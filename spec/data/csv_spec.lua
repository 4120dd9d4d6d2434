local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local process = require "spec.support.process"
local support = require "spec.data.support"

local CLEAN = "length,mass,kind\n1.5,1200,fig\n-0.25,30,café\n1234.5,4,fig\n"
local INPUTS, LABELS = { { 1.5, 1200 }, { -0.25, 30 }, { 1234.5, 4 } }, { 1, 0, 1 }
local BODY = CLEAN:match "\n(.*)"

local function csv(text, options)
  return ddprt.data.csv(support.file("table.csv", text), options or { label = -1 })
end

local function changed(...)
  local text = CLEAN
  for index = 1, select("#", ...), 2 do
    text = text:gsub(select(index, ...), (select(index + 1, ...)))
  end
  return text
end

local function with_first_column(...)
  return "," .. changed("\n(.)", "\n%%s,%1"):format(...)
end

describe("ddprt.data.csv", function()
  local latin = changed("é", "\233")
  for _, case in ipairs {
    { "a clean file", CLEAN },
    { "gzip", support.gzipped(CLEAN) },
    { "semicolons and decimal commas", changed(",", ";", "%.", ",") },
    { "tabs", changed(",", "\t") },
    { "bars", changed(",", " | ") },
    { "aligned columns", changed(",", "   ", "\n", "\n  ") },
    { "what numpy.savetxt writes", "# " .. changed(",", " ") },
    { "comments and no header", "# made on 1,2,3\n" .. BODY },
    { "spaces after commas", changed(",", ", ") },
    { "quoted decimal commas", changed("(%-?%d+)%.(%d+)", '"%1,%2"') },
    { "thousands with commas", changed("1200", '"1,200"', "1234", '"1,234', "4%.5", '4.5"') },
    { "thousands with points", changed(",", ";", "%.", ",", "12", "1.2") },
    { "thousands with narrow spaces, and a true minus", changed("12", "1\u{202F}2", "%-", "\u{2212}") },
    { "exponents and signs", changed("1200", "+1.2E3", "%-0%.25", "-25e-2", ",4,", ",4.000000000000000000000001,") },
    { "a BOM and CRLF", "\239\187\191" .. changed("\n", "\r\n") },
    { "bare carriage returns, and none at the end", changed("\n$", "", "\n", "\r") },
    { "Windows-1252, by the option", latin, { label = -1, encoding = "windows-1252" } },
    { "UTF-16", "\255\254" .. latin:gsub(".", "%0\0") },
    { "big-endian UTF-16", "\254\255" .. latin:gsub(".", "\0%0") },
    { "UTF-32", "\255\254\0\0" .. latin:gsub(".", "%0\0\0\0") },
    { "big-endian UTF-32", "\0\0\254\255" .. latin:gsub(".", "\0\0\0%0") },
    { "UTF-16 without a BOM, by the option", latin:gsub(".", "\0%0"), { label = -1, encoding = "utf-16be" } },
    { "a BOM that overrules the option", "\239\187\191" .. CLEAN, { label = -1, encoding = "latin1" } },
    { "quotes everywhere", changed("[^,\n]+", ' "%0" ') },
    { "quotes, commas and a line break in a name", changed("mass", '"mass,\n""net"""') },
    { "a title", 'Harvest of 2024\n"Exported", today\nBy: A. N.\n\n' .. CLEAN },
    { "a title padded with separators", "Harvest;;\n;;\n" .. changed(",", ";") },
    { "Excel's line that names the separator", "sep=:\n" .. changed(",", ":") },
    { "empty rows", changed("\n", "\n\n,,\n  \n") },
    { "trailing separators", changed("\n", ",,\n") },
    { "trailing separators on some rows", changed("fig", "fig,") },
    { "no header", BODY },
    { "a title and no header", "Harvest\n" .. BODY },
    { "pandas' row numbers", with_first_column(0, 1, 2) },
    { "row numbers from the middle of a table", with_first_column(700, 701, 702) },
    { "row numbers that were filtered and shuffled", with_first_column(5, 0, 2) },
    { "row numbers that became floats", with_first_column("0.0", "1.0", "2.0") },
    { "R's row names", with_first_column('"Fiat"', '"Lotus"', '"Volvo"') },
    { "a first column with no name, left out", with_first_column(1.5, 2, 9), { label = -1, ignore = 1 } },
    { "a first column with no name, as a feature", changed("length", ""), { label = -1, features = { 1, 2 } } },
    { "a header of years", changed("length,mass", "2023,2024"), { label = "kind" } },
    { "a header of numbers", "0,1,2\n" .. BODY, { label = 3, header = true } },
    { "the label under a usual name", changed("kind", "Class"), {} },
    { "a column of remarks", changed("\n", ',"a\nb"\n'), { label = "kind", ignore = -1 } },
    { "remarks with lines of as many cells", changed("\n", ',"a\nb, c, d, e"\n'), { label = "kind", ignore = -1 } },
    { "a row of totals", CLEAN .. "1,2,Total\n,,\n", { label = -1, skip_last = 1 } },
    { "a wide title", "a,b,c\n" .. CLEAN, { label = -1, skip_first = 1 } },
    { "rows with gaps", CLEAN .. "NA,1,fig\n1,,fig\n1,2,\n", { label = -1, missing = "skip" } },
    { "a gap to fill", changed(",30,", ",?,"), { label = -1, missing = 30 } },
  } do
    it("reads " .. case[1], function()
      local train = csv(case[2], case[3]).train
      assert.are.same({ INPUTS, LABELS }, { support.all(train) })
      assert.are.same({ "café", "fig" }, train.class_names)
    end)
  end

  for _, case in ipairs {
    { "1,234 alone", 'a,b\n7,0\n"1,234",1\n', { "line 3 has '1,234' in column 'a'", "give decimal" } },
    { "1.234 alone among semicolons", "a;b\n1.234;0\n7;1\n", { "line 2 has '1.234'", "give decimal" } },
    { "both decimal marks", "a;b\n1,5;0\n2.5;1\n", { "line 3 has '2.5'", "'1,5' on line 2" } },
    { "another mark than was given", CLEAN, { "line 2 has '1.5'", "options" }, { label = -1, decimal = "," } },
    { "decimal commas among commas", "a,b,c\n1,5,2,5,0\n3,5,4,5,1\n", { "line 1 has 3 cells and line 2 has 5" } },
    { "a cut last row", CLEAN .. "3.5,1", { "line 5 has 2 cells", "3 columns", "skip_last" } },
    { "a long row after a quoted break", changed("mass", '"m\r\ns"', "café", "a,b"), { "line 4 has 4 cells" } },
    { "an open quote", changed("café", '"café'), { "line 3 opens a quote" } },
    { "an open quote that a later one hides", changed("fig", '"fig'), { "line 2 opens a quote" } },
    { "a word among numbers", changed("30", "30 g"), { "line 3 has '30 g' in column 'mass'", "ignore" } },
    { "a gap", changed("30", ""), { "line 3 has nothing in column 'mass'", "missing = 'skip'" } },
    { "a number past f32", changed("30", "1e39"), { "line 3 has '1e39'", "too large" } },
    { "a header that could be a sample", "0,1,2\n5,6,1\n7,8,0\n", { "line 1 could be", "header = true" } },
    { "a first sample with a slip", "1.5,x,0\n5,6,1\n7,8,0\n", { "line 1 could be a header or a sample" } },
    { "two headers", "a,b,c\n" .. CLEAN, { "line 1 and line 2", "skip_first" } },
    { "no choice of label", CLEAN, { "say which column to predict" }, {} },
    { "a misspelt column", CLEAN, { "did you mean 'kind'?" }, { label = "knid" } },
    { "a label's value for a name", "1,n\n2,y\n3,y\n4,n\n", { "has no header" }, { label = "y" } },
    { "a missing label", changed("café", ""), { "line 3 has nothing in column 'kind'" } },
    { "NA as a label", changed("café", "NA"), { "line 3 has 'NA'", "classes" } },
    { "labels in two cases", changed("café", "Fig"), { "line 3 has 'Fig'", "line 2 has 'fig'" } },
    { "a label with a full stop", changed("café", "fig."), { "line 3 has 'fig.'", "line 2 has 'fig'" } },
    { "a label in wide letters", changed("café", "Ｆig"), { "line 3 has 'Ｆig'", "line 2 has 'fig'" } },
    { "an accent in two encodings", CLEAN .. "1,2,cafe\u{301}\n", { "line 5 has", "line 3 has 'café'" } },
    { "a word among numeric labels", "a,b\n1,0\n2,1\n3,l\n4,1\n", { "line 4 has 'l'", "line 2 has '0'" } },
    { "a row of totals", CLEAN .. "1,2,Total\n", { "line 5 has 'Total'", "skip_last" } },
    { "a negative label", "a,b\n1,1\n2,-1\n", { "line 3 has '-1'", "list the labels in classes" } },
    { "a fraction as a label", "a,b\n1,1\n2,0.5\n", { "line 3 has '0.5'", "give target" } },
    { "a label past the classes", "a,b\n1,1\n2,2\n", { "line 3", "0 to 1" }, { label = 2, classes = 2 } },
    { "a header alone", "a,b\n", { "no samples after line 1" } },
    { "an empty file", "", { "has no rows" } },
    { "one column", "a\n1\n2\n", { "have one column" } },
    { "a header of wavelengths", "400,410,kind\n4.9,3,b\n4.7,3.2,a\n4.1,3.3,a\n", { "line 1 could be a header" } },
    {
      "a header of years over numbers as large",
      "land,2019,2020\nfr,2700,2600\nit,2000,1890\nes,1390,1280\n",
      { "line 1 could be a header" },
      { target = -1, ignore = 1 },
    },
    { "a header of eight steps", "1,2,4,8,16,32,64,128\n5,1,9,2,7,3,8,0\n4,4,1,9,2,2,7,1\n", { "could be a header" } },
    { "a header of other numbers", "5,3,kind\n4,3,b\n6,2,a\n4,4,a\n", { "line 1 has 'kind'", "header = true" } },
    { "stray quotes round labels", 'x,z,k\n1,2,"a\n3,4,b\n5,6,a"\n7,8,b\n', { "line 2 opens a quote in column 3" } },
    {
      "ditto marks in a column that is left out",
      'who,x,k\r\nAda,1,a\r\n",2,b\r\n",3,a\r\nBo,4,b\r\n',
      { "line 3 opens a quote in column 1" },
      { label = -1, ignore = 1 },
    },
    { "measurements with no name", with_first_column(10.5, 20.1, 35.7), { "column 1 has no name", "ignore = 1" } },
    { "whole measurements with no name", with_first_column(10, 20, 35), { "column 1 has no name" } },
    { "repeated measurements with no name", with_first_column(1, 0, 1), { "column 1 has no name" } },
    { "categories with no name", with_first_column("f", "m", "f"), { "column 1 has no name" } },
    {
      "times that f32 merges",
      "t,k\n1700000001,a\n1700000030,b\n1700000060,a\n",
      { "column 't' runs from 1700000001 to 1700000060", "subtract = { t = 1700000001 }" },
    },
    { "dates that f32 merges", "x,day\n1,20240101\n2,20240130\n", { "column 'day' runs from" }, { target = -1 } },
    { "ids that f64 merges", "id,k\n1234567890123456789,a\n1234567890123456790,b\n", { "'id'", "12th digit" } },
    { "numbers that f32 makes 0", "m,k\n1e-50,a\n3e-50,b\n", { "column 'm' runs from 1e-50", "a smaller unit" } },
    {
      "totals that are named in a column that is left out",
      "who,x,y\na,1,10\nb,5,25\nc,2,5\nSumme,8,40\n",
      { "the last row is the sum", "skip_last" },
      { target = "y", ignore = "who" },
    },
    { "a sample that was commented out", "k,x\na,1\n# b,2\nb,3\n", { "line 3 has '# b'" }, { label = 1 } },
    { "labels that differ in leading zeros", "a,b\n1,01\n2,1\n", { "line 3 has '1'", "line 2 has '01'" } },
    { "-100 among labels with gaps", "a,b\n1,0\n2,100\n3,-100\n", { "line 4 has '-100'", "the loss ignores" } },
    {
      "a feature given twice",
      CLEAN,
      { "'mass' is among the features twice" },
      { label = 3, features = { 2, "mass" } },
    },
    { "a label that is ignored", CLEAN, { "'kind' is ignored, but is also predicted" }, { label = 3, ignore = 3 } },
    { "subtracting from the label", CLEAN, { "subtract has column 'kind'" }, { label = 3, subtract = { kind = 1 } } },
    {
      "a header that lacks a cell",
      "a,b\n1,5,0\n2,6,1\n3,7,0\n",
      { "line 1 has 2 cells" },
      { label = -1, header = true },
    },
    { "a short first sample", "a,5\nb,6,1\na,7,0\n", { "line 1 has 2 cells" }, { label = 1, header = false } },
    { "a zero byte", changed("fig", "f\0g"), { "byte 27 is zero" } },
    { "a download that failed", "<!DOCTYPE html>\n<p>1, 2</p>\n", { "it is a web page" } },
    { "a workbook", "PK\3\4\20\0\0\0", { "export a spreadsheet as CSV" } },
  } do
    it("refuses " .. case[1], function()
      support.refuses(function()
        csv(case[2], case[4])
      end, "table.csv", unpack(case[3]))
    end)
  end

  it("lets an option settle the decimal mark", function()
    for mark, wanted in pairs { ["."] = 1234, [","] = 1.234 } do
      expect.near({ { wanted } }, support.all(csv("a;b\n1,234;0\n", { label = 2, decimal = mark }).train), 1e-7)
    end
  end)

  it("keeps numeric labels, or numbers them as they are listed", function()
    local text = "# a,b\n1,3.0\n2,1\n3,3\n"
    local train = csv(text).train
    assert.are.same({ { 3, 1, 3 }, 4, { "a" } }, { select(2, support.all(train)), train.classes, train.columns })
    assert.are.same({ 0, 1, 0 }, select(2, support.all(csv(text, { label = "b", classes = { 3, 1 } }).train)))
  end)

  it("gives targets for a regression, and features in the order asked for", function()
    local train = csv("a,b,c\n1,TRUE,2.5\n3,false,-4\n", { target = "c", features = { "b", "a" } }).train
    assert.are.same({ { { 1, 1 }, { 0, 3 } }, { { 2.5 }, { -4 } } }, { support.all(train) })
  end)

  it("matches a test file's columns by name, and its classes to the training file's", function()
    local test = csv(CLEAN, { label = "kind", test = support.file("test.csv", "kind;mass;length\nfig;2;0,5\n") }).test
    assert.are.same({ { { 0.5, 2 } }, { 1 } }, { support.all(test) })
    support.refuses(function()
      csv(CLEAN, { label = "kind", test = support.file("test.csv", changed("café", "fig.")) })
    end, "test.csv: line 3 has 'fig.'", "none of the classes (café, fig)")
  end)

  it("refuses a test file whose columns could be others", function()
    for _, case in ipairs {
      { CLEAN, BODY, "table.csv has a header" },
      { BODY, CLEAN, "test.csv has a header" },
      { "a,A,kind\n1,2,fig\n", "kind,a\nfig,1\n", "could be column 1 or column 2" },
    } do
      support.refuses(function()
        csv(case[1], { label = -1, test = support.file("test.csv", case[2]) })
      end, case[3])
    end
  end)

  it("refuses a numeric test label that training lacks, unless the classes are given", function()
    local train = "a,label\n1,0\n2,2.0\n"
    for _, label in ipairs { 1, 3 } do
      local test = support.file("test.csv", "a,label\n1,2\n2," .. label)
      support.refuses(function()
        csv(train, { test = test })
      end, ("test.csv: line 3 has '%d'"):format(label), "no training sample")
      assert.are.same({ 2, label }, select(2, support.all(csv(train, { test = test, classes = 4 }).test)))
    end
  end)

  it("refuses labels that are nearly the same, unless they are listed", function()
    for _, twins in ipairs { { "New York", "new_york" }, { "École", "école" }, { "Oslo", "Ｏｓｌｏ" } } do
      local text = "a,label\n1," .. table.concat(twins, "\n1,")
      support.refuses(function()
        csv(text)
      end, ("line 3 has '%s'"):format(twins[2]), ("line 2 has '%s'"):format(twins[1]))
      assert.are.equal(2, csv(text, { classes = twins }).train.classes)
    end
    assert.are.equal(3, csv("a,label\n1,A\n1,A-\n1,-A").train.classes)
  end)

  it("keeps apart labels that are one number, if they are listed", function()
    local train = csv("a,label\n1,1.10\n2,1.1\n3,2.0\n", { classes = { "1.1", "1.10", 2 } }).train
    assert.are.same({ 1, 0, 2 }, select(2, support.all(train)))
  end)

  it("passes on a label of -100, which is no class", function()
    for _, options in ipairs { {}, { classes = 2 }, { missing = "skip" } } do
      local train = csv("a,label\n1,0\n2,-100\n3,1\n", options).train
      assert.are.same({ { 0, -100, 1 }, 2 }, { select(2, support.all(train)), train.classes })
    end
  end)

  it("does not take a target of many whole numbers for classes", function()
    local text = "a,target\n" .. ("x"):rep(30):gsub("()x", "1,%1\n")
    support.refuses(function()
      csv(text, {})
    end, "'target' has 30 different numbers", "for a regression")
    assert.are.equal(31, csv(text, { label = "target" }).train.classes)
  end)

  it("takes a first row for a sample if told to, or if the others are like it", function()
    assert.are.equal(4, csv("400,410,c\n4,3,b\n5,2,a\n4,4,a\n", { label = -1, header = false }).train.count)
    assert.are.equal(3, csv("1990,2001,a\n1985,1999,b\n1970,2020,a\n").train.count)
  end)

  it("subtracts before it rounds, in both files", function()
    local test = support.file("test.csv", "y,t\n20240103,1700000002.5\n")
    local subtract = { t = 1700000000, [-1] = 20240100 }
    local data =
      csv("t,y\n1700000001,20240101\n1700000030,20240130\n", { target = "y", subtract = subtract, test = test })
    assert.are.same({ { { 1 }, { 30 } }, { { 1 }, { 30 } } }, { support.all(data.train) })
    assert.are.same({ { { 2.5 } }, { { 3 } } }, { support.all(data.test) })
  end)

  it("rounds where that loses little: over a wide range, and in a constant's last bits", function()
    local text = "t,one,same,k\n1700000001,1,1e20,a\n1731000001,0.9999999999999999,1e20,b\n"
    local inputs = support.all(csv(text).train)
    assert.are.same({ 1700000000, 1, 1730999936 + 128, 1 }, { inputs[1][1], inputs[1][2], inputs[2][1], inputs[2][2] })
  end)

  it("refuses ignore beside features", function()
    support.refuses(function()
      csv(CLEAN, { label = 3, features = 1, ignore = 2 })
    end, "ignore would do nothing")
  end)
end)

describe("a table of 200 rows", function()
  local rows = { "id,far,same,label" }
  for id = 0, 199 do
    table.insert(rows, ("%d,%d,0.1,%s"):format(id, 1e6 + id % 2 * 4, id < 100 and "low" or "high"))
  end
  local path = support.file("table.csv", table.concat(rows, "\n"))

  it("splits at random into parts that share no row", function()
    local data, seen, low_in_test = ddprt.data.csv(path, { test = 0.25 }), {}, 0
    assert.are.same({ 150, 50 }, { data.train.count, data.test.count })
    for _, set in ipairs { data.train, data.test } do
      local inputs, labels = support.all(set)
      for index, row in ipairs(inputs) do
        assert.is_nil(seen[row[1]])
        assert.are.equal(row[1] < 100 and 1 or 0, labels[index])
        seen[row[1]], low_in_test = true, low_in_test + (set == data.test and labels[index] or 0)
      end
    end
    assert.is_true(low_in_test > 10 and low_in_test < 40)
    assert.are_not.same(
      support.all(data.test),
      (support.all(ddprt.data.split(ddprt.data.csv(path).train, { test = 0.25, seed = 1 }).test))
    )
  end)

  it("is normalised by the training set's statistics, with a constant column left at 0", function()
    local test = support.file("test.csv", "id,far,same,label\n399.5,1000008,0.1,low\n")
    local data, deviation = ddprt.data.normalize(ddprt.data.csv(path, { test = test })), math.sqrt((200 ^ 2 - 1) / 12)
    expect.near({ -99.5 / deviation, -1, 0 }, support.all(data.train)[1], 1e-5)
    expect.near({ { 300 / deviation, 3, 0 } }, support.all(data.test), 1e-5)
  end)

  it("is learnt by examples/csv.lua", function()
    assert.is_true(
      process.summary({ "train", "examples/csv.lua", "--threads", 1, "--set", "file=" .. path }).test_accuracy > 0.9
    )
  end)
end)
