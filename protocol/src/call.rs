//! Each request together with the type of what answers it.

use std::marker::PhantomData;
use std::time::Duration;

use uuid::Uuid;

use crate::{
    Allowed, ArtifactRequest, BytePath, Change, Checkpoint, CheckpointRequest, Commit, Committed, Content,
    Create, Created, FileInfo, FileRequest, Filter, Inspection, Kind, Lent, LogSpan, NewImage, Part,
    Permissions, Progress, Replacement, Reply, Request, Result, RunEvent, RunRequest, RunSpec, RunStatus,
    SaveAs, SaveStep, Screen, ShellState, Status, WindowSize,
};

/// A request whose answer is an `A`, or a failure.
#[derive(Debug)]
pub struct Call<A> {
    /// What is sent.
    pub request: Request,
    answer: PhantomData<fn() -> A>,
}

impl<A> Call<A> {
    /// Has a file call act as `user`, if one is given. Any other call stays as it is.
    pub fn by(self, user: Option<String>) -> Self {
        let request = match (self.request, user) {
            (Request::File(request), Some(user)) => Request::FileAs { user, request },
            (request, _) => request,
        };
        Self { request, ..self }
    }
}

/// What a [`Reply`] can carry.
pub trait Answer: Sized {
    /// The content of `reply`, or `reply` again if it carries something else.
    fn extract(reply: Reply) -> Result<Self, Box<Reply>>;

    /// The content of `reply`, or the failure that it is.
    fn of(reply: Reply) -> Result<Self> {
        Self::extract(reply).map_err(|other| match *other {
            Reply::Failed(failure) => failure,
            other => {
                let got = format!("{other:?}");
                let got = got.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
                let expected = std::any::type_name::<Self>();
                Kind::Internal.because(format!("expected {expected} from the supervisor, and got {got}"))
            }
        })
    }
}

/// One reply of an answer that comes in several.
#[derive(Debug)]
pub enum Piece<Item, End> {
    /// More replies follow this one.
    More(Item),
    /// The last reply.
    Last(End),
}

impl<Item: Answer, End: Answer> Answer for Piece<Item, End> {
    fn extract(reply: Reply) -> Result<Self, Box<Reply>> {
        Item::extract(reply).map(Self::More).or_else(|reply| End::extract(*reply).map(Self::Last))
    }
}

/// Whether another session has committed to the workspace.
#[derive(Debug, Clone, Copy)]
pub struct IsStale(pub bool);

macro_rules! answers {
    ($($answer:ty: $($reply:pat => $content:expr),+;)*) => {$(
        impl Answer for $answer {
            fn extract(reply: Reply) -> Result<Self, Box<Reply>> {
                match reply {
                    $($reply => Ok($content),)+
                    other => Err(Box::new(other)),
                }
            }
        }
    )*};
}

answers! {
    (): Reply::Done => ();
    Created: Reply::Created(created) => *created;
    Status: Reply::Status(status) => *status;
    Inspection: Reply::Inspection(inspection) => *inspection;
    Checkpoint: Reply::Checkpoint(checkpoint) => checkpoint;
    Vec<Checkpoint>: Reply::Checkpoints(checkpoints) => checkpoints;
    Lent: Reply::LentPlan(plan) => Lent::Plan(plan), Reply::LentVolume(chain) => Lent::Chain(chain);
    ShellState: Reply::LentShell(shell) => shell;
    RunStatus: Reply::Run(run) => run;
    Vec<RunStatus>: Reply::Runs(runs) => runs;
    RunEvent: Reply::Event(event) => event;
    LogSpan: Reply::Log(span) => span;
    Vec<FileInfo>: Reply::Files(files) => files;
    Content: Reply::Content(content) => content;
    Vec<u64>: Reply::Replaced(counts) => counts;
    Vec<Change>: Reply::Changes(changes) => changes;
    IsStale: Reply::Stale(is_stale) => IsStale(is_stale);
    Committed: Reply::Committed(committed) => committed;
    Progress: Reply::Progress(progress) => progress;
    NewImage: Reply::NewImage(image) => image;
    Screen: Reply::Screen(screen) => screen;
}

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) -> $answer:ty = $request:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name($($argument: $type),*) -> Call<$answer> {
            Call { request: $request, answer: PhantomData }
        }
    )*};
}

/// Entries in batches.
pub type Listing = Piece<Vec<FileInfo>, ()>;

calls! {
    /// Gives a spare its session, which ends with this connection until [`Request::Keep`] is sent.
    create(create: Create) -> Created = Request::Create(create.into());
    /// Describes the session.
    status() -> Status = Request::Status;
    /// Describes the session, its processes and its log.
    inspect() -> Inspection = Request::Inspect;
    /// Ends the session. The answer comes once its processes are gone.
    delete(purge: bool) -> () = Request::Delete { purge };
    /// Starts the idle time anew.
    keep_alive() -> () = Request::KeepAlive;
    /// Hides the directories of every gateway that has registered since the session began.
    mask_peers() -> () = Request::MaskPeers;

    /// Replaces what a private session may reach, for the connections that it makes afterwards.
    allow(entries: Vec<Allowed>) -> () = Request::Allow(entries);
    /// Connects to a port of the session. The socket comes with the answer, and is good while this connection lasts.
    connect(port: u16) -> () = Request::Connect { port };

    /// Starts a run. A foreground run's events with ids above `after` follow the answer.
    start_run(run: RunSpec, after: u64) -> RunStatus = Request::Run(RunRequest::Start { run: run.into(), after });
    /// Attaches to a durable run. Its events with ids above `after` follow the answer.
    follow_run(id: Uuid, after: u64) -> RunStatus = Request::Run(RunRequest::Follow { id, after });
    /// Describes a run.
    run_status(id: Uuid) -> RunStatus = Request::Run(RunRequest::Status(id));
    /// Lists the runs that the session remembers.
    list_runs() -> Vec<RunStatus> = Request::Run(RunRequest::List);
    /// Signals all that a run started.
    interrupt(id: Uuid, signal: i32) -> () = Request::Run(RunRequest::Interrupt { id, signal });
    /// Reads a background run's log, which follows the answer as data. It may `wait` for there to be any.
    read_log(id: Uuid, cursor: u64, wait: Duration) -> LogSpan = Request::Run(RunRequest::Log { id, cursor, wait });
    /// Feeds a run with the data that follows the request.
    write_input(id: Uuid, close: bool) -> () = Request::Run(RunRequest::Input { id, close });
    /// Resizes a run's terminal.
    resize(id: Uuid, size: WindowSize) -> () = Request::Run(RunRequest::Resize { id, size });
    /// Reads what a run's terminal shows, or showed last.
    screen(id: Uuid) -> Screen = Request::Run(RunRequest::Screen(id));

    /// Describes files, in the order asked.
    file_info(paths: Vec<BytePath>) -> Listing = Request::File(FileRequest::Info(paths));
    /// Finds files by pattern.
    search(path: BytePath, pattern: String) -> Listing = Request::File(FileRequest::Search { path, pattern });
    /// Lists a directory.
    list_directory(path: BytePath, depth: u64) -> Listing = Request::File(FileRequest::List { path, depth });
    /// Reads a file, which follows the answer as data.
    download(path: BytePath, part: Part) -> Content = Request::File(FileRequest::Download { path, part });
    /// Writes a file with the data that follows the request. A stream that does not end changes nothing.
    upload(path: BytePath, permissions: Permissions) -> () = Request::File(FileRequest::Upload(path, permissions));
    /// Removes files.
    remove_files(paths: Vec<BytePath>) -> () = Request::File(FileRequest::Remove(paths));
    /// Renames each first path to the second.
    move_files(moves: Vec<(BytePath, BytePath)>) -> () = Request::File(FileRequest::Move(moves));
    /// Sets modes and owners.
    set_permissions(all: Vec<(BytePath, Permissions)>) -> () = Request::File(FileRequest::SetPermissions(all));
    /// Replaces text, and counts the replacements in each file.
    replace(all: Vec<(BytePath, Replacement)>) -> Vec<u64> = Request::File(FileRequest::Replace(all));
    /// Makes directories, with their parents.
    make_directories(all: Vec<(BytePath, Permissions)>) -> () = Request::File(FileRequest::MakeDirectories(all));
    /// Removes directories, with their contents.
    remove_directories(paths: Vec<BytePath>) -> () = Request::File(FileRequest::RemoveDirectories(paths));
    /// Reads a directory as a tar, which follows the answer as data.
    pack(path: BytePath) -> () = Request::File(FileRequest::Pack(path));
    /// Unpacks the tar that follows the request into a directory.
    unpack(path: BytePath) -> () = Request::File(FileRequest::Unpack(path));

    /// Lists the changes to the overlay at `workspace`, or to the first.
    changes(workspace: Option<BytePath>, filter: Filter) -> Piece<Vec<Change>, IsStale> =
        Request::Artifact { workspace, request: ArtifactRequest::Changes, filter };
    /// Reads the changes as an archive, which follows the answer as data. The size is that before compression.
    diff(workspace: Option<BytePath>, filter: Filter) -> Content =
        Request::Artifact { workspace, request: ArtifactRequest::Diff, filter };
    /// Reads the changes as a patch, which follows the answer as data. The size is that of the files, old and new.
    patch(workspace: Option<BytePath>, filter: Filter) -> Content =
        Request::Artifact { workspace, request: ArtifactRequest::Patch, filter };
    /// Unpacks the archive that follows the request.
    apply(workspace: Option<BytePath>) -> () =
        Request::Artifact { workspace, request: ArtifactRequest::Apply, filter: Filter::default() };
    /// Writes the changes to the workspace.
    commit(workspace: Option<BytePath>, commit: Commit) -> Piece<Progress, Committed> =
        Request::Artifact { workspace, request: ArtifactRequest::Commit(commit), filter: Filter::default() };

    /// Takes a checkpoint.
    take_checkpoint() -> Checkpoint = Request::Checkpoint(CheckpointRequest::Take);
    /// Lists the checkpoints, oldest first.
    list_checkpoints() -> Vec<Checkpoint> = Request::Checkpoint(CheckpointRequest::List);
    /// Deletes a checkpoint.
    delete_checkpoint(id: Uuid) -> () = Request::Checkpoint(CheckpointRequest::Delete(id));
    /// Returns to a checkpoint, or to the session as created.
    rollback(checkpoint: Option<Uuid>) -> () = Request::Checkpoint(CheckpointRequest::Rollback(checkpoint));
    /// Keeps a checkpoint, or the present state, for forks to borrow while this connection lasts.
    offer(checkpoint: Option<Uuid>) -> Checkpoint = Request::Checkpoint(CheckpointRequest::Offer(checkpoint));
    /// From a fork to its parent: gets the manifest of an offer. Its layers last until the connection closes.
    borrow(offer: Uuid) -> Piece<Lent, ShellState> = Request::Checkpoint(CheckpointRequest::Borrow(offer));
    /// Saves a state as an image. The answer comes once that is on the disk.
    snapshot(request: SaveAs) -> NewImage = Request::Snapshot(request.into());
    /// Kills the session of a step of a build, and saves its root as an image, which stays until the session ends.
    save_step(request: SaveStep) -> NewImage = Request::SaveStep(request);
}
