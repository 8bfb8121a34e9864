//! Which network a session gets.

use isoexec_integration::{Gateway, Image, Session, Value, context, json, merged, text};

use super::{Pod, fetch};
use crate::fixtures::{assert_has, cli_output};
use crate::trees::Calls;

/// The mode that it shows, which is checked against what it has.
#[track_caller]
fn mode(session: &Session) -> String {
    let has = "{ grep -q eth0 /proc/net/dev && echo shared; } || { busybox wget -qO/dev/null 198.51.100.10 && echo private; } \
        || echo none";
    let shown = text(&session.state()["network"]["mode"]).to_owned();
    assert_eq!(session.sh(has).trim_end(), shown);
    shown
}

#[test]
fn images_and_forks_are_private_unless_a_mode_was_named() {
    let pod = Pod::start();
    for (fields, own, its_forks) in [
        (json!({}), "shared", "private"),
        (json!({"network": {}}), "shared", "private"),
        (json!({"share_net": true}), "shared", "shared"),
        (json!({"network": {"mode": "shared"}}), "shared", "shared"),
        (json!({"share_net": false}), "none", "none"),
        (json!({"network": {"allow": ["*"]}, "share_net": false}), "private", "private"),
    ] {
        let session = pod.session_with(fields.clone());
        assert_eq!([mode(&session), mode(&session.fork())], [own, its_forks], "{fields}");
        assert_eq!(mode(&pod.on_image(fields)), its_forks);
    }
}

#[test]
fn a_fork_may_name_another_network_and_gets_the_rights_that_go_with_it() {
    let pod = Pod::start();
    let parent = pod.allowing(&[]);
    parent.sh("kept=1");
    for name in ["shared", "private", "none"] {
        let fork = &parent.forks(json!({"network": {"mode": name}}))[0];
        assert_eq!([mode(fork), mode(&fork.fork())], [name, name]);
        assert_eq!(fork.sh("echo $kept"), "1\n");
        assert_eq!(fork.sh("setpriv --dump").contains("net_raw"), name != "shared");
    }
    let forked = cli_output(&pod, &["fork", &parent.id, "--allow", "web.test,db"]);
    let fork = pod.attach(forked.trim_end());
    assert_eq!([fetch(&fork, "db"), fetch(&fork, "answers.test")], ["page", "unresolved"]);
}

#[test]
fn builds_and_runs_on_an_image_are_private_unless_told_otherwise() {
    let pod = Pod::start();
    pod.import("base", Image::busybox().archive());
    let probe = "grep -c eth0 /proc/net/dev; wget -qO- web.test/page 2>/dev/null || echo cut off";
    let build = |query: &[(&str, &str)]| {
        let request = pod.request("POST", "/images/build").query("name", "built").query("no_cache", "true");
        let request = query.iter().fold(request, |request, (key, value)| request.query(key, value));
        request.body(context(&format!("FROM base\nRUN ({probe}) > /seen"), "")).events().for_each(drop);
        pod.create(json!({"image": "built"})).sh("cat /seen")
    };
    for (option, seen) in [
        (None, "0\npage\n"),
        (Some(("network", "shared")), "1\npage\n"),
        (Some(("network", "none")), "0\ncut off\n"),
        (Some(("allow", "web.test")), "0\npage\n"),
        (Some(("allow", "db")), "0\ncut off\n"),
    ] {
        assert_eq!(build(option.as_slice()), seen, "{option:?}");
        let flag = option.map(|(name, value)| format!("--{name}={value}"));
        let args: Vec<_> =
            ["run", "--image=base"].into_iter().chain(flag.as_deref()).chain([probe]).collect();
        assert_eq!(cli_output(&pod, &args), seen, "{option:?}");
    }
    assert_eq!(build(&[("allow", "")]), "0\ncut off\n");
    let offline = context(&format!("FROM base\nRUN --network=none ({probe}) > /seen"), "");
    let request = pod.request("POST", "/images/build").query("name", "offline").query("network", "shared");
    request.body(offline).events().for_each(drop);
    assert_eq!(pod.create(json!({"image": "offline"})).sh("cat /seen"), "0\ncut off\n");
}

#[test]
fn a_bad_network_is_refused_with_its_cause() {
    let gateway = Gateway::start();
    let create = |fields| {
        gateway.post("/session", merged(json!({"workspace": {"path": gateway.workspace()}}), fields))
    };
    let (shared, private) = (gateway.session(), gateway.session_with(json!({"network": {"allow": []}})));
    let put = |session: &Session, body: &Value| session.request("PUT", "/network").json(body).send();
    for (network, cause) in [
        (json!({"mode": "host"}), "unknown variant `host`"),
        (json!({"mode": "none", "allow": []}), "allow"),
        (json!({"allow": "a.test"}), "allow"),
        (json!({"allow": ["a.test", "https://a.test"]}), "allow[1]: \"https://a.test\" is a URL"),
        (json!({"allow": vec!["a.test"; 1025]}), "1024"),
        (json!({"alow": []}), "alow"),
    ] {
        let body = json!({"network": network});
        for reply in [create(body.clone()), shared.post("/fork", body), put(&private, &network)] {
            reply.expect_error_naming(400, "INVALID_REQUEST_BODY", cause);
        }
    }
    let clash = json!({"share_net": true, "network": {"allow": []}});
    create(clash).expect_error_naming(400, "INVALID_REQUEST_BODY", "share_net");
    put(&private, &json!({})).expect_error_naming(400, "INVALID_REQUEST_BODY", "allow");
    put(&shared, &json!({"allow": []})).expect_error_naming(409, "CONFLICT", "shared");
    assert_has(&private.state(), json!({"network": {"allow": []}}));
}

/// Does `work` on a thread that, with all that it starts, finds no netfilter in the kernel.
fn without_netfilter<T: Send + 'static>(work: fn() -> T) -> T {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let unless = |value: i64, skip| step(libc::BPF_JMP | libc::BPF_JEQ, value.try_into().unwrap(), skip);
    let mut steps = [
        load(0),
        unless(libc::SYS_socket, 3),
        load(32),
        unless(libc::NETLINK_NETFILTER.into(), 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT.unsigned_abs(), 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filtered = std::thread::spawn(move || {
        let program = libc::sock_fprog { len: steps.len().try_into().unwrap(), filter: steps.as_mut_ptr() };
        // SAFETY: `program` and its steps outlive the call.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
        work()
    });
    filtered.join().unwrap()
}

#[test]
fn where_it_cannot_be_had_a_default_falls_back_aloud_and_a_request_is_refused() {
    let gateway = without_netfilter(Gateway::start);
    assert_has(&gateway.capabilities(), json!({"available": true, "private_network_supported": false}));
    let parent = gateway.session();
    let fork = &parent.fork();
    assert!(text(&fork.created["warnings"][0]).contains("shares the Pod's ports"), "{}", fork.created);
    assert_has(&fork.state(), json!({"network": {"mode": "shared"}}));
    gateway.import("base", Image::busybox().archive());
    assert_eq!(gateway.create(json!({"image": "base"})).created["warnings"], fork.created["warnings"]);
    let private = json!({"network": {"mode": "private"}});
    parent.post("/fork", private.clone()).expect_error_naming(503, "NOT_SUPPORTED", "network.mode private");
    let create = merged(json!({"workspace": {"path": gateway.workspace()}}), private);
    gateway.post("/session", create).expect_error_naming(503, "NOT_SUPPORTED", "network.mode private");
}

#[test]
fn a_mount_point_made_in_the_root_spoils_no_later_network() {
    let gateway = Gateway::builder().args(["--spares", "0"]).allow_writable().start();
    for mode in ["private", "none"] {
        let bind = json!({"source": gateway.directory("data"), "dest": "/no-such-place", "readonly": true});
        let session = gateway.session_with(json!({"binds": [bind], "network": {"mode": mode}}));
        (0..2).for_each(|_| session.rollback(None));
        for session in [session.fork(), session] {
            assert_eq!(session.sh("cat /proc/sys/net/ipv4/ip_unprivileged_port_start"), "0\n");
        }
    }
}
