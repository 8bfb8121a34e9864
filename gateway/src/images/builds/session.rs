//! The session of one RUN. It is never told to stay, so it ends with its connection, however that ends.

use isoexec_images::build::{Execution, Process};
use isoexec_images::{Held, Image};
use isoexec_protocol::{
    Create, EnvPolicy, Frame, Kind, Limits, Mode, NetworkMode, Preparation, Reason, Result, RunEvent,
    RunSpec, SaveStep, Spec, WritableRoot, call, new_id,
};

use super::text::Decoder;
use super::{Event, Patron, Steps, Tally};
use crate::images::Images;
use crate::network::prefer_private;
use crate::on_image::{Asked, Named, put_on_image};
use crate::plain::plain_spec;
use crate::supervisors::Link;

/// Returns the image that the step leaves.
pub async fn run(
    images: &Images,
    execution: Execution,
    tally: &mut Tally,
    patron: &mut impl Patron,
) -> Result<Held> {
    let _turn = images.steps.acquire().await.expect("the semaphore is never closed");
    let Steps { launcher, limits, network } = patron.sessions().await?;
    let mut spec = spec_of(
        &execution,
        images.store.hold(&execution.image)?.image(),
        limits,
        launcher.host.upper_max_bytes,
    )?;
    if execution.process.has_network {
        network.apply(&mut spec);
    } else {
        spec.shape.set_network(NetworkMode::None);
    }
    if let Some(warning) = prefer_private(&mut spec, &launcher.host)? {
        patron.show(Event::Output(format!("isoexec: warning: {warning}\n"))).await?;
    }
    let Execution { process: Process { argv, user, .. }, text, .. } = execution;
    // The session is root's, which enters the directory for any user, as Docker does.
    let user = Some(user).filter(|user| !user.is_empty());
    let run = RunSpec {
        id: new_id(),
        fresh: true,
        argv,
        user,
        raw: true,
        merge_stderr: true,
        ..RunSpec::default()
    };

    let mut session = launcher.spare(Preparation::Nothing)?;
    let work = async {
        session.create(Create::transient(spec)).await?;
        session.link.call(call::start_run(run, 0)).await?;
        follow(&mut session.link, &text, tally, patron).await?;
        let limits = images.setup.limits;
        let request =
            SaveStep { created_by: text, store_bytes: limits.store_bytes, layer_bytes: limits.layer_bytes };
        images.store.hold(&session.link.call(call::save_step(request)).await?.digest.parse()?)
    };
    let made = work.await;
    session.end().await;
    made
}

/// That of an ordinary session on `image`, with the step's variables and directory, and its mounts.
fn spec_of(execution: &Execution, image: &Image, limits: Limits, max_size_bytes: u64) -> Result<Spec> {
    let Execution { process, mounts, .. } = execution;
    let mut spec = plain_spec("/".into(), Mode::Overlay, max_size_bytes);
    spec.shape.root = Some(WritableRoot {
        step: Some(mounts.clone()),
        ..WritableRoot::over_container(&spec.workspaces[0])
    });
    spec.shape.limits = limits;
    spec.shape.env = EnvPolicy::Allow(Vec::new());
    let mut image = Image { config: Default::default(), ..image.clone() };
    image.config.env =
        Some(process.variables.iter().map(|(name, value)| format!("{name}={value}")).collect());
    image.config.working_dir = Some(process.directory.clone());
    let name = format!("build-step@{}", image.digest).parse()?;
    let asked = Asked { named: Named::Nothing, names_uid_mode: false, lists_root: false };
    put_on_image(&mut spec, (&name, &image), asked).map(|()| spec)
}

/// Passes on the run's output until it ends, which must be well.
async fn follow(link: &mut Link, text: &str, tally: &mut Tally, patron: &mut impl Patron) -> Result<()> {
    let mut decoder = Decoder::default();
    let outcome = loop {
        let (output, outcome) = match link.run_event().await? {
            Frame::Data(bytes) => (decoder.feed(&bytes), None),
            Frame::Message(RunEvent::Finished { outcome, .. }) => (decoder.finish(), Some(outcome)),
            Frame::Message(_) => continue,
        };
        if !output.is_empty() {
            tally.output.push(&output);
            patron.show(Event::Output(output)).await?;
        }
        if let Some(outcome) = outcome {
            break outcome;
        }
    };
    let how = match (outcome.reason, outcome.exit_code) {
        (Reason::Exited, 0) => return Ok(()),
        (Reason::Exited, code) => format!("exit code {code}"),
        (Reason::UpperLimit, _) => "upper_limit; see --isolation-upper-max-bytes".into(),
        (reason, _) => reason.name().into(),
    };
    tally.exit_code = Some(outcome.exit_code);
    Err(Kind::Invalid.because(format!("{text:.200} ended with {how}")))
}
