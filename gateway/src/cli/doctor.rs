//! `doctor`.

use std::process::ExitCode;

use isoexec_protocol::Result;
use serde_json::json;

use super::output::{Output, table};
use crate::probe::{Feature, Findings};
use crate::settings::Isolation;

pub async fn doctor(isolation: Isolation, output: Output) -> Result<ExitCode> {
    let findings = Findings::assume(&isolation)?.verify(&Feature::ALL).await?;
    let probes = Feature::ALL.map(|feature| (feature.name(), findings.lack(feature)));
    let json = probes.map(|(name, lack)| json!({"feature": name, "ok": lack.is_none(), "message": lack}));
    // Without isolation the rest were not tried.
    let shown = if findings.has(Feature::Isolation) { &probes[..] } else { &probes[..1] };
    let row = |&(name, lack): &(&str, Option<&String>)| {
        [name.into(), lack.map_or("ok", |_| "unavailable").into(), lack.cloned().unwrap_or_default()]
    };
    output.show(&json, || table(shown.iter().map(row)))?;
    Ok(if findings.has(Feature::Isolation) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
