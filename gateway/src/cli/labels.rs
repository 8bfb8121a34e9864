//! The flags that give labels, and those that choose sessions by them.

use clap::Args;
use isoexec_protocol::{Kind, Labels, Result, Selector};

#[derive(Args)]
pub struct LabelFlags {
    /// Give the session this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

fn label(text: &str) -> Result<(String, String)> {
    let Selector { key, value } = text.parse()?;
    Ok((key, value.ok_or_else(|| Kind::Invalid.because("a label is KEY=VALUE"))?))
}

impl From<LabelFlags> for Labels {
    fn from(flags: LabelFlags) -> Self {
        flags.label.into_iter().collect()
    }
}

#[derive(Args)]
pub struct SelectorFlags {
    /// Only the sessions with this label; if it is repeated, with all of them
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    pub label: Vec<Selector>,
}

pub fn shown(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}
