// tests/cli/support/shop.rs describes the modes.
const assert = require("assert");
const fs = require("fs");
const path = require("path");
const querystring = require("querystring");
const util = require("util");

function spin(steps) {
  let total = 0;
  for (let step = 0; step < steps; step++) total += Math.sqrt(step) * (step % 7);
  return total;
}

const sixty = () => spin(6000);
const thirty = () => spin(3000);
const ten = () => spin(1000);

function split() {
  let total = 0;
  for (let round = 0; round < 200; round++) total += sixty() + thirty() + ten();
  return total;
}

const items = Array.from({ length: 60 }, (_, id) => ({ id, name: `item ${id}`, tags: new Set(["a", "b"]) }));

function library() {
  assert.deepStrictEqual(structuredClone(items), items);
  for (const { name } of items) {
    querystring.parse(querystring.stringify({ name, sizes: [1, 2] }));
    path.normalize(`/shop/../items/${name}`);
  }
  return util.inspect(items, { depth: 5 }).replace(/\s+/g, " ");
}

const work = process.argv[2] === "split" ? split : library;
fs.writeSync(1, "ready\n");
while (work()) fs.writeSync(1, ".");
