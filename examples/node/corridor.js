// Q-learning in a corridor, recorded to a Rollbook server. In this folder: npm install && node corridor.js

import { init } from "./rollbook.js";

const config = { cells: 8, time_limit: 16, episodes: 60, alpha: 0.5, step_cost: 0.1 };
const q = Array.from({ length: config.cells }, () => [0, 0]); // steps cost, so an untried move looks best

function play() {
  const steps = [];
  for (let cell = 0; ; ) {
    const action = q[cell][1] > q[cell][0] ? 1 : 0;
    const next = Math.max(0, cell + (action ? 1 : -1));
    const terminated = next === config.cells - 1;
    const truncated = !terminated && steps.length + 1 === config.time_limit;
    const reward = terminated ? 1 : -config.step_cost;
    q[cell][action] += config.alpha * (reward + (terminated ? 0 : Math.max(...q[next])) - q[cell][action]);
    steps.push({ obs: [cell, steps.length], action, reward, terminated, truncated });
    if (terminated || truncated) return [steps, [next, steps.length]];
    cell = next;
  }
}

const run = await init({ project: "corridor", name: "node", config });
let failed = true;
try {
  for (let episode = 0; episode < config.episodes; episode++) {
    const startedAt = Date.now();
    await run.episode(...play(), startedAt);
    await run.log("start_value", Math.max(...q[0]));
  }
  failed = false;
} finally {
  await run.finish({ failed });
}
console.log(`recorded ${config.episodes} episodes`);
