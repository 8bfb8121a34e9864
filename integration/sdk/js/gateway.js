// A gateway of the tests' own, and the released SDK's adapter pointed at it.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import { IsolatedSessionsAdapter } from "@alibaba-group/opensandbox/internal";

const EXECUTABLE = process.env.ISOEXEC_BIN ?? fileURLToPath(new URL("../../../target/isoexec", import.meta.url));
const TOKEN = "sdk-test-token";

/** Starts a gateway that ends with the test `t`, and makes a workspace that holds `docs/guide.md`. */
export async function start(t) {
  const root = mkdtempSync(`${tmpdir()}/isoexec-`);
  const flags = [
    "--listen=127.0.0.1:0",
    `--access-token=${TOKEN}`,
    `--runtime-dir=${root}/run`,
    `--peers-dir=${root}/run/peers`,
    `--isolation-upper-root=${root}/upper`,
    `--isolation-allowed-writable=${root}`,
    `--isolator=${process.env.ISOEXEC_TEST_ISOLATOR ?? "bwrap"}`,
    "--log-level=error",
  ];
  const env = { PATH: process.env.PATH, PLAIN: "plain", DEMO_TOKEN: "secret" };
  const gateway = spawn(EXECUTABLE, ["serve", ...flags], { env, stdio: ["ignore", "ignore", "inherit"] });
  const ended = once(gateway, "exit");
  let isolation;
  t.after(async () => {
    try {
      // Sessions outlive the gateway, so none may be left behind.
      for (const { session_id } of (await isolation?.list()) ?? []) {
        await (await isolation.attach(session_id)).delete();
      }
    } finally {
      gateway.kill();
      await ended;
      rmSync(root, { recursive: true, force: true, maxRetries: 10 });
    }
  });

  const deadline = Date.now() + 30_000;
  while (!existsSync(`${root}/run/address`) && gateway.exitCode === null && Date.now() < deadline) {
    await setTimeout(10);
  }
  const baseUrl = `http://${readFileSync(`${root}/run/address`, "utf8").trim()}`;
  isolation = new IsolatedSessionsAdapter({ baseUrl, headers: { "X-EXECD-ACCESS-TOKEN": TOKEN } });

  const workspace = `${root}/workspace`;
  mkdirSync(`${workspace}/docs`, { recursive: true });
  writeFileSync(`${workspace}/docs/guide.md`, "one\ntwo\nthree\n");
  const create = (mode, fields) => isolation.create({ workspace: { path: workspace, mode }, ...fields });
  return { isolation, workspace, create };
}

/** A stream's text, joined as the SDK's users join it. */
export function joined(messages) {
  return messages.map(({ text }) => text).join("");
}

/** The standard output of `code`. */
export async function stdout(session, code, options) {
  return joined((await session.run(code, options)).logs.stdout);
}
