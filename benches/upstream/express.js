// express-rate-limit in each of its header modes. GET /MODE/KEY is limited for each key, and
// PUT /MODE/KEY/RATE sets that key's requests a second.
const express = require("express");
const { rateLimit } = require("express-rate-limit");

const modes = {
  "draft-8": { windowMs: 5000, standardHeaders: "draft-8", legacyHeaders: false },
  legacy: { windowMs: 5000 },
  silent: { windowMs: 1000, legacyHeaders: false },
};
const rates = new Map();
const app = express();
for (const [mode, options] of Object.entries(modes)) {
  const limiter = rateLimit({
    ...options,
    keyGenerator: (request) => request.params.key,
    limit: (request) => (rates.get(request.params.key) * options.windowMs) / 1000,
  });
  app.get(`/${mode}/:key`, limiter, (_, response) => response.end());
}
app.put("/:mode/:key/:rate", (request, response) => {
  rates.set(request.params.key, Number(request.params.rate));
  response.end();
});
const server = app.listen(Number(process.argv[2]), "127.0.0.1");
// By default, idle connections would be closed just as the next window opens.
server.keepAliveTimeout = 0;

// Ends with the benchmark, however that ends.
process.stdin.on("end", () => process.exit()).resume();
