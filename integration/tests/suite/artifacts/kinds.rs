//! Every kind of change comes through diff, apply and commit.

use isoexec_integration::{Gateway, Value, json, merged, snapshot};

use crate::fixtures::persisted;
use crate::trees::{Calls, Place, copy_of, layer, on_disk, on_each_upper, workspace_with};

const ORIGINAL: &str = "put file; put other; put a/x; put a/sub/y; put a/sub/deep/z; put b/x; put b/w
mkdir empty; ln -s file link; ln -s a dir-link; find . -exec touch -hd @1500000000 {} +";

/// A change, and a script that must succeed wherever the change has arrived.
struct Change<'a> {
    setup: &'a str,
    edit: &'a str,
    check: &'a str,
}

impl Change<'_> {
    fn comes_through(&self, gateway: &Gateway, fields: &Value, commit: Value) {
        let original = workspace_with(gateway, &format!("{ORIGINAL}\n{}", self.setup));
        let [plain, workspace, receiving] = [(); 3].map(|()| copy_of(gateway, &original));
        let untouched = snapshot(&workspace);
        let session = gateway.session_over(&workspace, fields.clone());
        plain.edit(self.edit);
        session.edit(self.edit);
        let view = session.tree();
        view.clone().without_times().assert_is(&plain.tree().without_times(), "the session's view");
        let assert_arrived = |place: &dyn Place, what: &str| {
            place.tree().assert_is(&view, what);
            place.edit(&format!("# {what}\n{}\n:", self.check));
        };

        let archive = session.diff();
        assert_arrived(&layer::applied(gateway, &original, &archive), "the diff");
        let receiver = gateway.session_over(&receiving, fields.clone());
        receiver.apply(&archive).expect(200);
        assert_arrived(&receiver, "the diff applied to a session");
        assert!(snapshot(&workspace) == untouched, "the workspace changed before the commit");

        let commit = merged(commit, json!({"keep_special_bits": true}));
        let is_retained = fields == &persisted();
        if is_retained {
            session.end();
        }
        session.commit(commit.clone());
        assert_arrived(&workspace, "the committed workspace");
        if !is_retained {
            assert_arrived(&session, "the view after the commit");
        }
        session.assert_unchanged();
        session.commit(commit);
        assert_arrived(&workspace, "the workspace committed twice");
    }

    fn comes_through_on_disk(&self) {
        let gateway = Gateway::start();
        self.comes_through(&gateway, &on_disk(), json!({"reset_upper_after": true}));
        self.comes_through(&gateway, &persisted(), json!({}));
    }

    fn comes_through_everywhere(&self) {
        on_each_upper(|gateway, fields| self.comes_through(gateway, &fields, json!({})));
        self.comes_through_on_disk();
    }
}

fn assert_comes_through(edit: &str) {
    Change { setup: "", edit, check: "" }.comes_through_everywhere();
}

#[test]
fn new_edited_and_deleted_files() {
    assert_comes_through("put n/e/w; mkdir hollow; echo more >> a/x; : > other; rm -r file a/sub empty");
}

#[test]
fn an_edit_that_keeps_size_and_time() {
    assert_comes_through("put file FILE; touch -d @1500000000 file");
}

#[test]
fn replaced_directories() {
    assert_comes_through("rm -r a b; put a/sub/fresh; put a/x again; mkdir b");
}

#[test]
fn renamed_directories() {
    assert_comes_through(
        "mv a/sub/deep b/deep; mv a c; echo more >> c/sub/y; rm c/x; mv -T b empty; put a/new",
    );
}

#[test]
fn swapped_directories() {
    assert_comes_through("mv a t; mv b a; mv t b");
}

#[test]
fn a_directory_that_trades_places_with_its_child() {
    assert_comes_through("mv a/sub t; mv a t/sub; mv t a");
}

#[test]
fn a_directory_renamed_and_renamed_back() {
    assert_comes_through("mv a t; rm t/x; mv t a");
}

#[test]
fn changes_of_type() {
    assert_comes_through(
        "rm -r file other a b link dir-link empty
        put file/inside; ln -s b other; put a; ln -s file b; put link; put dir-link/x; mkfifo empty",
    );
}

#[test]
fn symbolic_links() {
    assert_comes_through(
        "ln -sfn other link; ln -s /no/such/place dangling; ln -s ../.. a/up; ln -s $(seq -s/ 90) long",
    );
}

#[test]
fn hard_links() {
    let edit = "put new; ln new b/second; ln new third; ln file a/alias";
    let check = "test new -ef b/second; test new -ef third; test file -ef a/alias; test ! new -ef file";
    Change { setup: "", edit, check }.comes_through_everywhere();
}

#[test]
fn hard_links_inside_a_renamed_directory() {
    Change { setup: "ln a/x a/sub/twin", edit: "mv a c", check: "test c/x -ef c/sub/twin" }
        .comes_through_everywhere();
}

#[test]
fn modes_and_owners() {
    assert_comes_through(
        "chown 12:34 file a; chown -h 56:78 link; chown 3000000:3000001 other; put tool; chown 9 tool
        chmod 6755 tool; chmod 0 file; chmod 1777 empty; chmod 2750 b; put shut/in; chmod 500 shut",
    );
}

#[test]
fn times() {
    let edit = "put n/new; put a/sub/new; touch -hd @1000000000 file link n/new n a/sub empty";
    let check = "test $(stat -c %Y file link n/new n a/sub empty | uniq) = 1000000000";
    Change { setup: "", edit, check }.comes_through_everywhere();
}

/// Only on disk: tmpfs has user attributes from Linux 6.6.
#[test]
fn extended_attributes() {
    let setup = "xattr other user.kept 1; xattr b/x user.gone 2; xattr b user.gone 3; xattr a/x user.moved 4";
    let edit = r#"xattr file user.bytes $'\xff=\x01'; put new; xattr new user.empty ''; xattr empty user.dir d
        echo more >> other; mv a c; py 'os.removexattr("b/x", "user.gone"); os.removexattr("b", "user.gone")'"#;
    Change { setup, edit, check: "" }.comes_through_on_disk();
}

#[test]
fn sparse_files() {
    let edit = "truncate -s 2M holes void; printf data | dd of=holes bs=1M seek=1 conv=notrunc status=none";
    let check = "test $(stat -c %b holes) -lt 512; test $(stat -c %b void) -lt 512";
    Change { setup: "", edit, check }.comes_through_everywhere();
}

#[test]
fn odd_and_long_names() {
    let setup = r"put $'gone\xfe'; put $(printf 'g%.0s' {1..250})";
    let edit = r"rm g*; put $'caf\xe9/\xff'; put $'new\nline'; put ' -x *'; put 日本語
        long=$(printf 'n%.0s' {1..255}); put $long/$long/$long; ln $long/$long/$long twin";
    Change { setup, edit, check: "" }.comes_through_everywhere();
}
