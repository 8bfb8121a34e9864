//! What a COPY or an ADD asks for.

use std::path::PathBuf;

use serde::Serialize;

use super::{Mode, Planner, Root, Settings, from_root, invalid, unknown_flag};
use crate::build::Error;
use crate::build::dockerfile::{Flag, Source};

/// Its paths are relative to their roots.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Copy {
    /// `None` is the context.
    #[serde(skip)]
    pub from: Option<Root>,
    pub sources: Vec<CopySource>,
    pub destination: PathBuf,
    /// Whether the destination is spelt as a directory.
    pub is_into: bool,
    pub unpacks: bool,
    pub owner: Option<String>,
    pub mode: Option<Mode>,
}

#[derive(Debug, PartialEq, Serialize)]
pub enum CopySource {
    /// It may have wildcards.
    Path(PathBuf),
    Document {
        name: String,
        content: String,
    },
}

fn is_remote(source: &str) -> bool {
    ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|start| source.starts_with(start))
}

impl Planner<'_> {
    pub(super) fn copy(
        &mut self,
        stage: usize,
        flags: &[Flag],
        (is_add, sources, destination): (bool, &[Source], &str),
        settings: &Settings,
    ) -> Result<Copy, Error> {
        let variables = &settings.variables;
        let destination = self.expander.word(destination, variables)?;
        let mut copy = Copy {
            destination: from_root(settings.directory(), &destination),
            is_into: matches!(destination.rsplit('/').next(), Some("" | ".")),
            unpacks: is_add,
            ..Copy::default()
        };
        for source in sources {
            copy.sources.push(match source {
                Source::Path(word) => match self.expander.word(word, variables)? {
                    url if is_remote(&url) => {
                        return Err(
                            invalid("a URL or a git repository is not supported; fetch it in a RUN").into()
                        );
                    }
                    path => CopySource::Path(from_root("", &path)),
                },
                Source::Document(document) => {
                    let content = document.content();
                    let content = if document.is_quoted {
                        content
                    } else {
                        self.expander.document(&content, variables)?
                    };
                    CopySource::Document { name: document.name.clone(), content }
                }
            });
        }
        for (name, value) in flags {
            let value = Some(self.expander.word(value, variables)?).filter(|value| !value.is_empty());
            match (&**name, value) {
                ("from", Some(source)) if !is_add => copy.from = Some(self.source(stage, &source)?),
                ("from", None) => return Err(invalid("--from names nothing").into()),
                ("chown", owner) => copy.owner = owner,
                ("chmod", mode) => copy.mode = mode.map(|mode| mode.parse()).transpose()?,
                ("link", _) => {}
                _ => return Err(unknown_flag(name).into()),
            }
        }
        Ok(copy)
    }
}
