//! Each route says by its code what is wrong with a path.

use isoexec_integration::{Gateway, json};

use super::{
    FileCalls, PROJECT, assert_is_a_directory, assert_not_a_directory, assert_refused, every_read,
    every_write, tar_of,
};
use crate::trees::{Place, workspace_with};

#[test]
fn a_directory_a_file_and_nothing_are_told_apart() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    let before = session.tree();
    for directory in ["src", "src/", "src-link"] {
        assert_is_a_directory([
            session.download(directory),
            session.upload(directory, "x"),
            session.replace(directory, "a", "b"),
        ]);
    }
    assert_is_a_directory([
        session.on_path("DELETE", "/files", "src"),
        session.rename("notes.txt", "empty"),
        session.unpack(".", &tar_of(&["first", "src"])),
    ]);

    for file in ["notes.txt", "link"] {
        let beneath = format!("{file}/beneath");
        assert_not_a_directory(every_read(&session, file, &beneath));
        assert_not_a_directory(every_write(&session, file, &beneath));
    }
    assert_not_a_directory([
        session.download("notes.txt/"),
        session.on_path("DELETE", "/files", "notes.txt/"),
        session.rename("src", "notes.txt"),
        session.unpack(".", &tar_of(&["first", "notes.txt/beneath"])),
    ]);

    let absent = [
        session.on_path("GET", "/files/info", "absent"),
        session.download("absent/file"),
        session.on_path("GET", "/directories/list", "absent"),
        session.pack("absent"),
        session.replace("absent", "a", "b"),
        session.rename("absent", "other"),
    ];
    assert_refused(absent, 404, "FILE_NOT_FOUND");
    session.tree().assert_is(&before, "the workspace");
}
