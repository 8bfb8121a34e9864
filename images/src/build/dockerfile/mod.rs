//! A Dockerfile's syntax: its stages and their instructions, with no variable expanded yet.

mod lines;
pub mod words;

use isoexec_protocol::{Failure, Kind, Result};
use parse_dockerfile::{self as parser, HealthcheckArguments, JsonOrStringArray, UnescapedString};

pub use self::lines::HereDocument;
use super::{AtLine, Error};

const MAX_STAGES: usize = 256;
/// Stands for `<<` while the library reads a line whose here-documents have been taken away. No line holds a NUL.
const HIDDEN_OPENING: &str = "\0";

#[derive(Debug)]
pub struct Dockerfile {
    pub escape: char,
    /// The ARGs before the first stage.
    pub globals: Vec<Instruction>,
    /// At least one.
    pub stages: Vec<Stage>,
}

#[derive(Debug)]
pub struct Stage {
    pub line: usize,
    pub flags: Vec<Flag>,
    pub base: String,
    /// In lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug)]
pub struct Instruction {
    pub line: usize,
    pub text: String,
    pub flags: Vec<Flag>,
    pub body: Body,
}

/// A name without its dashes, and a value, which is empty if there is none.
pub type Flag = (String, String);

#[derive(Debug, PartialEq)]
pub enum Body {
    Arg(String),
    Run(Command, Vec<HereDocument>),
    Copy {
        is_add: bool,
        sources: Vec<Source>,
        destination: String,
    },
    Env(String),
    Label(String),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Expose(Vec<String>),
    Volume(Vec<String>),
    /// `None` turns the check off.
    Healthcheck(Option<Command>),
    Stopsignal(String),
    Maintainer(String),
    Unsupported,
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Path(String),
    Document(HereDocument),
}

impl Command {
    /// Whether it is nothing but the opening of a here-document.
    pub fn is_only_an_opening(&self) -> bool {
        let Self::Shell(text) = self else { return false };
        lines::opening(text).is_some_and(|after| words::split(after.trim_start_matches('-'), '\\').len() == 1)
    }
}

impl Dockerfile {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let (escape, lines) = lines::read(bytes)?;
        let mut file = Self { escape, globals: Vec::new(), stages: Vec::new() };
        for line in lines {
            let number = line.number;
            file.add(line).at(number)?;
        }
        if file.stages.is_empty() {
            return Err(Kind::Invalid.because("the Dockerfile has no FROM")).at(1);
        }
        Ok(file)
    }

    fn add(&mut self, lines::Line { number: line, text, documents }: lines::Line) -> Result<()> {
        let shown = if documents.is_empty() { text.clone() } else { text.replace("<<", HIDDEN_OPENING) };
        let alone = format!("FROM scratch\n{shown}");
        let parsed = parser::parse_iter(&alone).map_err(|error| refusal(&error))?.nth(1).transpose();
        let (flags, body) = match parsed {
            Ok(Some(parser::Instruction::From(_))) if self.stages.len() == MAX_STAGES => {
                return Err(Kind::Invalid.because(format!("a Dockerfile has at most {MAX_STAGES} stages")));
            }
            Ok(Some(parser::Instruction::From(from))) => {
                let name = from.as_.map(|(_, name)| name.value.to_lowercase());
                let (flags, base) = (flags_of(&from.options), text_of(&from.image));
                self.stages.push(Stage { line, flags, base, name, instructions: Vec::new() });
                return Ok(());
            }
            Ok(parsed) => parsed.map_or((Vec::new(), Body::Unsupported), |parsed| meaning(parsed, documents)),
            // The library wants an argument, but this is how an inherited entrypoint is cleared.
            Err(_) if text.split_whitespace().collect::<String>().eq_ignore_ascii_case("ENTRYPOINT[]") => {
                (Vec::new(), Body::Entrypoint(Command::Exec(Vec::new())))
            }
            Err(error) => return Err(Kind::Invalid.because(format!("{}: {text:.100}", refusal(&error)))),
        };
        let list = match (self.stages.last_mut(), &body) {
            (Some(stage), _) => &mut stage.instructions,
            (None, Body::Arg(_)) => &mut self.globals,
            (None, _) => return Err(Kind::Invalid.because("only ARG may come before the first FROM")),
        };
        list.push(Instruction { line, text, flags, body });
        Ok(())
    }
}

/// Without the place, since the library sees one line at a time.
fn refusal(error: &parser::Error) -> Failure {
    let message = error.to_string();
    Kind::Invalid.because(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
}

fn text_of(string: &UnescapedString<'_>) -> String {
    string.value.to_string()
}

fn texts_of(strings: &[UnescapedString<'_>]) -> Vec<String> {
    strings.iter().map(text_of).collect()
}

fn flags_of(flags: &[parser::Flag<'_>]) -> Vec<Flag> {
    flags
        .iter()
        .map(|flag| (text_of(&flag.name), flag.value.as_ref().map(text_of).unwrap_or_default()))
        .collect()
}

fn command_of(command: &parser::Command<'_>) -> Option<Command> {
    match command {
        parser::Command::Exec(words) => Some(Command::Exec(texts_of(&words.value))),
        parser::Command::Shell(text) => Some(Command::Shell(text.value.replace(HIDDEN_OPENING, "<<"))),
        _ => None,
    }
}

fn copy_of(
    is_add: bool,
    sources: &[parser::Source<'_>],
    destination: &UnescapedString<'_>,
    documents: Vec<HereDocument>,
) -> Option<Body> {
    let mut documents = documents.into_iter();
    let mut words = sources.iter();
    let mut sources = Vec::new();
    while let Some(word) = words.next() {
        let parser::Source::Path(word) = word else { return None };
        sources.push(match word.value.strip_prefix(HIDDEN_OPENING) {
            Some("" | "-") => words.next().and(documents.next()).map(Source::Document)?,
            Some(_) => Source::Document(documents.next()?),
            None => Source::Path(text_of(word)),
        });
    }
    documents.next().is_none().then(|| Body::Copy { is_add, sources, destination: text_of(destination) })
}

fn meaning(parsed: parser::Instruction<'_>, documents: Vec<HereDocument>) -> (Vec<Flag>, Body) {
    use parser::Instruction as Parsed;
    let flags = match &parsed {
        Parsed::Add(add) => flags_of(&add.options),
        Parsed::Copy(copy) => flags_of(&copy.options),
        Parsed::Healthcheck(check) => flags_of(&check.options),
        Parsed::Run(run) => flags_of(&run.options),
        _ => Vec::new(),
    };
    let body = match parsed {
        Parsed::Add(add) => copy_of(true, &add.src, &add.dest, documents),
        Parsed::Arg(arg) => Some(Body::Arg(text_of(&arg.arguments))),
        Parsed::Cmd(cmd) => command_of(&cmd.arguments).map(Body::Cmd),
        Parsed::Copy(copy) => copy_of(false, &copy.src, &copy.dest, documents),
        Parsed::Entrypoint(entrypoint) => command_of(&entrypoint.arguments).map(Body::Entrypoint),
        Parsed::Env(env) => Some(Body::Env(text_of(&env.arguments))),
        Parsed::Expose(expose) => Some(Body::Expose(texts_of(&expose.arguments))),
        Parsed::Healthcheck(check) => Some(Body::Healthcheck(match &check.arguments {
            HealthcheckArguments::Cmd { arguments, .. } => command_of(arguments),
            _ => None,
        })),
        Parsed::Label(label) => Some(Body::Label(text_of(&label.arguments))),
        Parsed::Maintainer(maintainer) => Some(Body::Maintainer(text_of(&maintainer.name))),
        Parsed::Run(run) => command_of(&run.arguments).map(|command| Body::Run(command, documents)),
        Parsed::Shell(shell) => Some(Body::Shell(texts_of(&shell.arguments))),
        Parsed::Stopsignal(signal) => Some(Body::Stopsignal(text_of(&signal.arguments))),
        Parsed::User(user) => Some(Body::User(text_of(&user.arguments))),
        Parsed::Volume(volume) => Some(Body::Volume(match &volume.arguments {
            JsonOrStringArray::Json(paths) => texts_of(&paths.value),
            JsonOrStringArray::String(paths) => texts_of(paths),
        })),
        Parsed::Workdir(workdir) => Some(Body::Workdir(text_of(&workdir.arguments))),
        _ => None,
    };
    (flags, body.unwrap_or(Body::Unsupported))
}
