//! What inotify and other readers see of an upload.

use isoexec_integration::{EventStream, Session, json};

use super::{FileCalls, in_writable_modes};

/// Prints the name in each event of the mask, and the size that the file then has.
const WATCHER: &str = r"
import ctypes, os, struct
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
path, mask = os.environ['WATCHED'], int(os.environ['MASK'])
assert libc.inotify_add_watch(fd, path.encode(), mask) > 0
print('watching', flush=True)
while True:
    events = os.read(fd, 65536)
    while events:
        length = struct.unpack('iIII', events[:16])[3]
        name, events = events[16:16 + length].rstrip(b'\0').decode(), events[16 + length:]
        file = os.path.join(path, name) if name else path
        size = len(open(file, 'rb').read()) if os.path.exists(file) else None
        print(f'<{name} {size}>', flush=True)
";
const MODIFY: u32 = 2;
const CLOSE_WRITE: u32 = 8;

fn watch(session: &Session, path: &str, mask: u32) -> EventStream {
    let envs = json!({"WATCHED": path, "MASK": mask.to_string()});
    let mut watcher =
        session.stream(json!({"code": "PATH=/usr/bin:$PATH python3", "stdin": WATCHER, "envs": envs}));
    watcher.until_output("watching");
    watcher
}

#[test]
fn a_watcher_of_the_file_sees_every_upload() {
    in_writable_modes(|session, _| {
        session.sh("echo > other; chown 1234 other");
        for (file, mask) in [("notes.txt", MODIFY), ("other", CLOSE_WRITE)] {
            let mut watcher = watch(session, file, mask);
            for size in [3, 2 << 20, 0, 5] {
                session.upload(file, vec![b'x'; size]).expect(200);
                watcher.until_output(&format!("< {size}>"));
            }
            session.replace(file, "x", "yy").expect(200);
            watcher.until_output("< 10>");
        }
    });
}

#[test]
fn a_watcher_of_the_directory_sees_every_upload_under_its_name() {
    in_writable_modes(|session, _| {
        for mask in [MODIFY, CLOSE_WRITE] {
            let mut watcher = watch(session, "empty", mask);
            for size in [3, 4, 5] {
                session.upload(&format!("empty/small{mask}"), vec![b'x'; size]).expect(200);
                watcher.until(|event| {
                    let text = event.data["text"].as_str().unwrap_or_default();
                    assert!(!text.contains(['#', '.']), "a temporary name shows: {text}");
                    text.contains(&format!("<small{mask} {size}>"))
                });
            }
            for size in [2 << 20, 3 << 20] {
                session.upload(&format!("empty/large{mask}"), vec![b'x'; size]).expect(200);
                watcher.until_output(&format!("<large{mask} {size}>"));
            }
        }
    });
}

#[test]
fn a_reader_in_the_session_sees_one_version_or_another() {
    in_writable_modes(|session, _| {
        session.sh("exec 7< notes.txt; ln lines.txt twin");
        session.upload("notes.txt", "new").expect(200);
        session.upload("twin", "new").expect(200);
        assert_eq!(
            session.sh("cat <&7; exec 7<&-; cat notes.txt twin; head -c 3 lines.txt"),
            "0123456789newnewone"
        );

        let versions = [vec![b'a'; 300_000], vec![b'b'; 200_000]];
        session.upload("shared", &versions[0]).expect(200);
        let reader = "import os, time
print('reading', flush=True)
while not os.path.exists('stop'):
    with open('shared', 'rb') as file: assert file.read() in (b'a' * 300000, b'b' * 200000)
    time.sleep(0.0005)";
        let mut reader = session.stream(json!({"code": "PATH=/usr/bin:$PATH python3", "stdin": reader}));
        reader.until_output("reading");
        for version in versions.iter().cycle().take(30) {
            session.upload("shared", version).expect(200);
        }
        session.upload("stop", "").expect(200);
        reader.finish().success();
    });
}
