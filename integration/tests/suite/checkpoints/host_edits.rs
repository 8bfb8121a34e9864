//! A checkpoint that the host's own edits would show through is refused.

use isoexec_integration::json;

use super::PROJECT;
use crate::trees::{Calls, Place, on_each_upper, workspace_with};

#[test]
fn rollback_and_fork_are_409_once_the_host_has_changed_what_they_would_show() {
    on_each_upper(|gateway, fields| {
        for theirs in [
            "put dir/sub/two theirs",
            "touch -r file ../time; put file FILE; touch -r ../time file",
            "put dir/sub/added",
            "rm doomed",
            "mv dir moved",
            "chmod 600 file",
        ] {
            println!("-- {theirs}");
            let workspace = workspace_with(gateway, PROJECT);
            let session = gateway.session_over(&workspace, fields.clone());
            session.edit("put own before");
            let checkpoint = json!({"checkpoint_id": session.checkpoint()});
            session.edit("put own after");
            workspace.edit(theirs);
            for (route, body) in
                [("/rollback", &checkpoint), ("/fork", &checkpoint), ("/rollback", &json!({}))]
            {
                session.post(route, body.clone()).expect_error(409, "STALE");
            }
            assert_eq!(session.sh("cat own"), "after");
        }
    });
}

#[test]
fn a_host_s_edit_that_a_checkpoint_covers_or_postdates_does_not_matter() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let session = gateway.session_over(&workspace, fields);
        workspace.edit("put dir/one earlier");
        session.edit("put file ours; rm doomed");
        let view = session.tree();
        assert_eq!(session.sh("cat dir/one"), "earlier");
        let checkpoint = session.checkpoint();
        workspace.edit("put file theirs; put doomed theirs");
        session.forks(json!({"checkpoint_id": checkpoint}))[0].tree().assert_is(&view, "the fork");
        session.rollback(Some(&checkpoint));
        session.tree().assert_is(&view, "the checkpoint");
    });
}
