//! `doctor`.

use std::process::ExitCode;

use isoexec_protocol::Result;
use isoexec_supervisor::probe::kernel;
use serde::Serialize;

use super::output::{Output, table};
use crate::probe::{Feature, Findings};
use crate::settings::Isolation;

#[derive(Clone, Serialize)]
struct Probe {
    feature: &'static str,
    ok: bool,
    message: Option<String>,
}

impl Probe {
    fn of(feature: &'static str, lack: Option<&String>) -> Self {
        Self { feature, ok: lack.is_none(), message: lack.cloned() }
    }

    fn row(&self) -> [String; 3] {
        let verdict = if self.ok { "ok" } else { "unavailable" };
        [self.feature.into(), verdict.into(), self.message.clone().unwrap_or_default()]
    }
}

pub async fn doctor(isolation: Isolation, output: Output) -> Result<ExitCode> {
    let findings = Findings::assume(&isolation)?.verify(&Feature::ALL).await?;
    let mut probes = Feature::ALL.map(|feature| Probe::of(feature.name(), findings.lack(feature))).to_vec();
    if let missing @ [_, ..] = &kernel::done_without()[..] {
        let message = Some(format!("missing, and done without: {}", missing.join(", ")));
        probes.push(Probe { feature: "kernel", ok: true, message });
    }
    // Without isolation the rest were not tried.
    let shown = if findings.has(Feature::Isolation) { &probes[..] } else { &probes[..1] };
    output.show(&probes, || table(shown.iter().map(Probe::row)))?;
    Ok(if findings.has(Feature::Isolation) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
