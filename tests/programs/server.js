// An HTTP server that computes and allocates for each request. The argument is its port.
const http = require("http");

function checksum(seed) {
  const words = new Map();
  for (let step = 0; step < 3000; step++) {
    const word = `word ${(seed * step) % 977}`;
    words.set(word, (words.get(word) ?? 0) + step);
  }
  return words.size;
}

let served = 0;
function handle(_request, response) {
  response.end(JSON.stringify({ sum: checksum(++served) }));
}

http.createServer(handle).listen(Number(process.argv[2]), "127.0.0.1", () => console.log(`ready ${process.title}`));
