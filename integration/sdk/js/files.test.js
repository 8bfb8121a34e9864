// Every file call of the released SDK, checked against what the shell sees.

import assert from "node:assert/strict";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import { start, stdout } from "./gateway.js";

const paths = (entries) => entries.map(({ path }) => path);

function testInWritableModes(name, body) {
  for (const mode of ["overlay", "rw"]) {
    test(`${name} in ${mode}`, async (t) => {
      const { create, workspace } = await start(t);
      const session = await create(mode);
      await body(session.files, (code) => stdout(session, code), workspace);
    });
  }
}

testInWritableModes("write", async (files, sh) => {
  async function* chunks() {
    yield Buffer.from("stre");
    yield Buffer.from("amed");
  }
  await files.writeFiles([
    { path: "new/é &+%.txt", data: "text\r\n" },
    { path: "bytes", data: new Uint8Array([0, 255]), mode: 600, owner: "daemon", group: "daemon" },
    { path: "/tmp/stream", data: chunks() },
  ]);
  assert.equal(await sh("cat -v new/é* bytes /tmp/stream"), "text^M\n^@M-^?streamed");
  assert.equal(await sh("stat -c '%a %U:%G' new/* bytes"), "644 root:root\n600 daemon:daemon\n");
});

testInWritableModes("read", async (files, sh, workspace) => {
  const guide = `${workspace}/docs/guide.md`;
  assert.equal(await files.readFile(guide), "one\ntwo\nthree\n");
  assert.equal(await files.readFile(guide, { offset: 2, limit: 2 }), "two\nthree");
  assert.equal(Buffer.from(await files.readBytes(guide, { range: "bytes=4-6" })).toString(), "two");
  const numbers = await sh("seq 100000 | tee numbers");
  assert.equal((await buffer(files.readBytesStream("numbers"))).toString(), numbers);
});

testInWritableModes("info, search and list", async (files, sh, workspace) => {
  await sh("mkdir docs/deep; echo text > docs/deep/more.md; chmod 640 docs/deep/*; touch -d @86400 docs/deep/*");
  const infos = await files.getFileInfo(["docs/deep/more.md", "docs"]);
  const { type, size, mode, owner, modifiedAt } = infos["docs/deep/more.md"];
  assert.deepEqual([type, size, mode, owner, modifiedAt], ["file", 5, 640, "root", new Date(86_400_000)]);
  assert.equal(infos.docs.type, "directory");

  const documents = [`${workspace}/docs/deep/more.md`, `${workspace}/docs/guide.md`];
  for (const pattern of ["*.md", "**/*.md", undefined]) {
    assert.deepEqual(paths(await files.search({ path: workspace, pattern })), documents);
  }
  const listed = await files.listDirectory({ path: `${workspace}/docs`, depth: 2 });
  assert.deepEqual(paths(listed), [`${workspace}/docs/deep`, ...documents]);
});

testInWritableModes("directories, moves, permissions and deletes", async (files, sh) => {
  await files.createDirectories([{ path: "made/deep", mode: 750 }]);
  await files.moveFiles([{ src: "docs", dest: "made/manual" }]);
  await files.setPermissions([{ path: "made/manual/guide.md", mode: 400, owner: "daemon" }]);
  assert.equal(await sh("ls; stat -c '%a %U' made/deep made/manual/*"), "made\n750 root\n400 daemon\n");
  await files.deleteFiles(["made/manual/guide.md", "absent"]);
  assert.equal(await sh("ls made/manual"), "");
  await files.deleteDirectories(["made"]);
  assert.equal(await sh("ls"), "");
});

testInWritableModes("replace", async (files, sh) => {
  const path = "docs/guide.md";
  await files.replaceContents([{ path, oldContent: "one", newContent: "first" }]);
  const results = await files.replaceContentsDetailed([{ path, oldContent: "t", newContent: "T" }]);
  assert.deepEqual(results, [{ path, replacedCount: 3 }]);
  assert.equal(await sh(`cat ${path}`), "firsT\nTwo\nThree\n");
});

test("errors keep their status", async (t) => {
  const { files } = await (await start(t)).create("ro");
  await assert.rejects(files.readFile("absent"), { statusCode: 404 });
  await assert.rejects(files.getFileInfo(["absent"]), { statusCode: 404 });
  await assert.rejects(files.readFile("../outside"), { statusCode: 400 });
  await assert.rejects(files.writeFiles([{ path: "made", data: "text" }]), { statusCode: 403 });
  await assert.rejects(files.deleteFiles(["docs/guide.md"]), { statusCode: 403 });
});
