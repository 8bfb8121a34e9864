//! The command line.

mod artifacts;
mod attach;
mod bars;
mod bodies;
mod build;
mod checkpoints;
mod copy;
mod doctor;
mod exec;
mod finder;
mod images;
mod input;
mod keeping;
mod labels;
mod landing;
mod listing;
mod making;
mod network;
mod output;
mod patch;
mod roots;
mod run;
mod sessions;
mod signals;
mod summary;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use isoexec_protocol::{Context, Kind, Result, RuntimeDir};

use self::output::Output;
use crate::service::Sessions;
use crate::settings::{DEFAULT_RUNTIME_DIR, IsolationFlags, ServeFlags};

/// Isolated shell sessions for AI agents and RL workers
#[derive(Parser)]
#[command(name = "isoexec", version, after_help = "ID is any unique prefix of a session's id.")]
struct Cli {
    /// Where supervisors' sockets are [default: /run/isoexec]
    #[arg(long, global = true, display_order = 99, env = "ISOEXEC_RUNTIME_DIR", value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
    /// Print JSON in place of tables
    #[arg(long, global = true, display_order = 99)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the HTTP API
    Serve(ServeFlags),
    /// Run one command in a session of its own
    Run(run::RunFlags),
    /// Make a session and print its id
    Create(making::CreateFlags),
    /// Run a command in a session
    Exec(exec::ExecFlags),
    /// Copy files into or out of a session
    Cp(copy::CopyFlags),
    /// List live and retained sessions
    Ls(listing::ListFlags),
    /// Show a session's spec, processes, queue and usage
    Inspect { id: String },
    /// Show a session's recent events, or a background run's log
    Logs { id: String, run: Option<String> },
    /// End sessions; their changes are lost unless they were created with `persist`
    Kill(listing::EndFlags),
    /// End sessions and drop their changes, retained or not
    Rm(listing::EndFlags),
    /// List what a session changed
    Changes(artifacts::ChangesFlags),
    /// Write a session's changes as a tar.gz or a patch
    Diff(artifacts::DiffFlags),
    /// Unpack a tar, such as that of `diff`, into a session
    Apply(artifacts::ApplyFlags),
    /// Write a session's changes to its workspace
    Commit(artifacts::CommitFlags),
    /// Take a checkpoint and print its id
    Checkpoint { id: String },
    /// Return a session to a checkpoint, or to how it was created
    Rollback { id: String, checkpoint: Option<String> },
    /// Fork a session and print the new ids
    Fork(checkpoints::ForkFlags),
    /// Carry a local port's connections to a port of a session, and print the local address
    Forward(network::ForwardFlags),
    /// Save a session as an image, and print its name and digest
    Snapshot {
        id: String,
        name: String,
        /// Save this checkpoint, not the present state
        #[arg(long)]
        checkpoint: Option<String>,
    },
    /// Work on the store of container images
    Image(images::Flags),
    /// Try each feature, and give the remedy for those that fail
    Doctor(IsolationFlags),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
    /// Print the OpenAPI document
    Openapi,
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    execute(Cli::parse_from(with_double_dashes(std::env::args_os().collect()))).unwrap_or_else(|failure| {
        eprintln!("isoexec: {}", output::printable(&failure.message));
        ExitCode::FAILURE
    })
}

/// Upstream's flags take one dash or two, so `serve`'s do.
fn with_double_dashes(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|command| command == "serve") {
        let mut cli = Cli::command();
        cli.build();
        let names: Vec<_> = cli
            .find_subcommand("serve")
            .into_iter()
            .flat_map(|serve| serve.get_arguments())
            .filter_map(|flag| flag.get_long())
            .collect();
        for argument in &mut arguments {
            if let Some(flag) = argument.to_str().and_then(|text| text.strip_prefix('-'))
                && flag.split('=').next().is_some_and(|name| names.contains(&name))
            {
                *argument = format!("--{flag}").into();
            }
        }
    }
    arguments
}

fn execute(Cli { runtime_dir, json, command }: Cli) -> Result<ExitCode> {
    // If whoever started us ignores SIGCHLD, the kernel would reap our children before we learn how they ended.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGCHLD, Default::default());
    let output = Output { json };
    let refused = |error: crate::settings::Error| Kind::Invalid.because(error.to_string());
    let directory = RuntimeDir(runtime_dir.clone().unwrap_or(DEFAULT_RUNTIME_DIR.into()));
    let host = crate::serve::read_host(&directory);
    let service = Sessions::standalone(directory, host);
    let beside_gateway = |flags: IsolationFlags| {
        flags.resolve_beside_gateway(runtime_dir.clone(), crate::serve::read_image_setup).map_err(refused)
    };
    let done = match command {
        Command::Serve(flags) => return crate::serve::main(flags.resolve(runtime_dir).map_err(refused)?),
        Command::Run(flags) => {
            let isolation = match flags.options.shares_state() {
                true => beside_gateway(flags.isolation)?.0,
                false => flags.isolation.resolve(runtime_dir).map_err(refused)?,
            };
            return block_on(run::run(isolation, flags.options));
        }
        Command::Create(flags) => {
            block_on(making::create(beside_gateway(flags.isolation)?.0, flags.options, output))
        }
        Command::Doctor(flags) => {
            return block_on(doctor::doctor(flags.resolve(runtime_dir).map_err(refused)?, output));
        }
        Command::Image(images::Flags { command, isolation }) => {
            let (isolation, published) = beside_gateway(isolation)?;
            block_on(images::execute(isolation, published, command, output))
        }
        Command::Exec(flags) => return block_on(exec::exec(&service, flags)),
        Command::Cp(flags) => block_on(copy::copy(&service, flags)),
        Command::Ls(flags) => block_on(listing::list(&service, flags, output)),
        Command::Inspect { id } => block_on(sessions::inspect(&service, &id, output)),
        Command::Logs { id, run } => block_on(sessions::logs(&service, &id, run.as_deref(), output)),
        Command::Kill(flags) => block_on(listing::end(&service, flags, false)),
        Command::Rm(flags) => block_on(listing::end(&service, flags, true)),
        Command::Changes(flags) => block_on(artifacts::changes(&service, flags, output)),
        Command::Diff(flags) => block_on(artifacts::diff(&service, flags)),
        Command::Apply(flags) => block_on(artifacts::apply(&service, flags)),
        Command::Commit(flags) => block_on(artifacts::commit(&service, flags, output)),
        Command::Checkpoint { id } => block_on(checkpoints::take(&service, &id, output)),
        Command::Rollback { id, checkpoint } => {
            block_on(checkpoints::rollback(&service, &id, checkpoint.as_deref()))
        }
        Command::Fork(flags) => {
            crate::probe::raise_open_files();
            block_on(checkpoints::fork(&service, flags, output))
        }
        Command::Forward(flags) => {
            crate::probe::raise_open_files();
            block_on(network::forward(&service, flags, output))
        }
        Command::Snapshot { id, name, checkpoint } => {
            let never_served =
                || Kind::Unavailable.because(format!("no gateway has run in {:?}", service.runtime_dir.0));
            let setup = crate::serve::read_image_setup(&service.runtime_dir).ok_or_else(never_served)?;
            let images = crate::images::Images::standalone(setup, (*service.runtime_dir).clone());
            block_on(checkpoints::snapshot((&service, &images), &id, checkpoint.as_deref(), &name, output))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "isoexec", &mut script);
            output::print(script)
        }
        Command::Man => output::print(manual().cannot("write the manual page")?),
        Command::Openapi => output::print(crate::api::openapi::document()),
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // Warnings, such as a supervisor's failure to clear up, go to the operator.
    let warnings =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN);
    warnings.without_time().with_target(false).init();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .cannot("start the event loop")?
        .block_on(work)
}

/// One page, with a section for each command.
fn manual() -> std::io::Result<Vec<u8>> {
    let mut page = Vec::new();
    let cli = Cli::command().disable_help_subcommand(true);
    let whole = clap_mangen::Man::new(cli.clone());
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_options_section(&mut page)?;
    let commands = cli.get_subcommands().flat_map(|command| {
        let inner = command.get_subcommands().map(|inner| (format!("{command} {inner}"), inner));
        [(command.to_string(), command)].into_iter().chain(inner.collect::<Vec<_>>())
    });
    for (name, command) in commands {
        let mut section = Vec::new();
        let part = clap_mangen::Man::new(
            command.clone().bin_name(format!("isoexec {name}")).disable_help_flag(true),
        );
        part.render_synopsis_section(&mut section)?;
        part.render_description_section(&mut section)?;
        part.render_options_section(&mut section)?;
        page.extend(format!(".SH {}\n", name.to_uppercase()).bytes());
        page.extend(
            String::from_utf8_lossy(&section)
                .lines()
                .flat_map(|line| [if line.starts_with(".SH") { ".PP" } else { line }, "\n"])
                .collect::<String>()
                .bytes(),
        );
    }
    whole.render_extra_section(&mut page).map(|()| page)
}
