// Sessions and runs through the released SDK.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { existsSync, writeFileSync } from "node:fs";
import { test } from "node:test";

import { joined, start, stdout } from "./gateway.js";

test("a repository is mended and tested in a session and stays untouched", async (t) => {
  const { create, workspace } = await start(t);
  const outside = (script) => execSync(script, { cwd: workspace, env: { PATH: process.env.PATH }, encoding: "utf8" });
  writeFileSync(`${workspace}/add.js`, "module.exports = (a, b) => a * b;\n");
  writeFileSync(`${workspace}/check.js`, "require('assert').equal(require('./add')(2, 3), 5);\n");
  outside("git init -q && git config user.name test && git config user.email test@example.invalid");
  outside("git add . && git commit -qm 'Add the calculator'");
  const snapshot = () => outside("find . -printf '%p %T@\\n' -type f -exec cksum {} +");
  const before = snapshot();

  const session = await create();
  assert.equal((await session.run("node check.js")).exitCode, 1);
  await session.files.replaceContents([{ path: "add.js", oldContent: "*", newContent: "+" }]);
  assert.equal((await session.run("node check.js && git commit -qam 'Mend add'")).exitCode, 0);
  assert.equal(await stdout(session, "git log --format=%s"), "Mend add\nAdd the calculator\n");
  await session.delete();
  assert.equal(snapshot(), before);
});

test("capabilities, get, list and delete", async (t) => {
  const { isolation, create } = await start(t);
  const { available, setpriv_available, diff_supported } = await isolation.capabilities();
  assert.deepEqual([available, setpriv_available, diff_supported], [true, true, true]);

  const session = await create();
  const { status, created_at } = await session.get();
  assert.deepEqual([status, created_at], ["active", session.info.created_at]);
  assert.deepEqual((await isolation.list()).map(({ session_id }) => session_id), [session.sessionId]);
  await session.delete();
  assert.deepEqual(await isolation.list(), []);
  await assert.rejects(session.get(), /404/);
  await assert.rejects(session.run("true"), { statusCode: 404 });
  await assert.rejects(isolation.attach(session.sessionId), /404/);
});

test("attach gives the create fields and the same shell", async (t) => {
  const { isolation, create, workspace } = await start(t);
  const fields = {
    profile: "balanced",
    extra_writable: [`${workspace}/docs`],
    binds: [{ source: workspace, dest: "/data", readonly: true }],
    share_net: true,
    env_passthrough: { mode: "allow", keys: ["DEMO_TOKEN"] },
    uid: 0,
    gid: 4321,
    uid_mode: "setpriv",
    idle_timeout_seconds: 600,
  };
  const session = await create("ro", fields);
  await session.run("kept=yes");
  const attached = await isolation.attach(session.sessionId);
  for (const [name, value] of Object.entries(fields)) {
    assert.deepEqual(attached.info[name], value, name);
  }
  assert.deepEqual([attached.info.workspace.path, attached.info.workspace.mode], [workspace, "ro"]);
  assert.equal(await stdout(attached, "echo $kept $DEMO_TOKEN $PLAIN $(id -g)"), "yes secret 4321\n");
});

test("output, exit codes, handlers, envs and timeouts", async (t) => {
  const session = await (await start(t)).create();
  const seen = new Set();
  const names = ["onInit", "onStdout", "onStderr", "onError", "onExecutionComplete"];
  const handlers = Object.fromEntries(names.map((name) => [name, () => void seen.add(name)]));
  const run = await session.run("printf 'a\\n\\nb'; echo problem >&2; exit 3", {}, handlers);
  assert.deepEqual([joined(run.logs.stdout), joined(run.logs.stderr), run.exitCode], ["a\n\nb", "problem\n", 3]);
  assert.deepEqual(seen, new Set(names));

  const value = "it's $(quoted)\n\"twice\"";
  assert.equal(await stdout(session, 'copy=$GIVEN; printf %s "$GIVEN"', { envs: { GIVEN: value } }), value);
  assert.equal((await session.run("sleep 1000", { timeout_seconds: 1 })).exitCode, 137);
  assert.equal(await stdout(session, 'printf %s "$GIVEN$copy"'), value);
});

test("an aborted run ends and the session goes on", async (t) => {
  const session = await (await start(t)).create();
  const abort = new AbortController();
  const handlers = { onStdout: () => abort.abort() };
  await assert.rejects(session.run("echo started; sleep 1000", {}, handlers, abort.signal), { name: "AbortError" });
  assert.equal(await stdout(session, "echo next"), "next\n");
});

test("runOnce and withSession leave no session", async (t) => {
  const { isolation, workspace } = await start(t);
  const binds = [{ source: `${workspace}/docs`, dest: "/manual", readonly: true }];
  const run = await isolation.runOnce("cp /manual/guide.md .", workspace, { workspaceMode: "rw", binds });
  assert.deepEqual([run.exitCode, existsSync(`${workspace}/guide.md`)], [0, true]);
  const listing = await isolation.withSession({ workspace: { path: workspace } }, (session) => stdout(session, "ls"));
  assert.equal(listing, "docs\nguide.md\n");
  assert.deepEqual(await isolation.list(), []);
});
