//! The file routes.

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::Bench;
use crate::client::{BUFFER_BYTES, Connection, Result, over, pour};
use crate::report::{Samples, time};

const SIZE: u64 = 1 << 30;

/// Shell text that makes `count` small files under `tree`, a hundred to a directory.
pub fn make_tree(count: usize) -> String {
    format!(
        "for d in $(seq {}); do mkdir -p tree/$d; for n in $(seq 100); do : >tree/$d/f$n.py; done; done",
        count / 100
    )
}

fn loopback() -> Result<(TcpStream, Stdio)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let ours = TcpStream::connect(listener.local_addr()?)?;
    Ok((ours, OwnedFd::from(listener.accept()?.0).into()))
}

fn send_content(mut socket: &TcpStream) -> Result<()> {
    let block = vec![b'x'; BUFFER_BYTES];
    Ok((0..SIZE / BUFFER_BYTES as u64).try_for_each(|_| socket.write_all(&block))?)
}

fn cat_in(file: &Path) -> Result<()> {
    let (ours, theirs) = loopback()?;
    let mut cat = Command::new("cat").stdin(theirs).stdout(File::create(file)?).spawn()?;
    send_content(&ours)?;
    drop(ours);
    Ok(cat.wait().map(drop)?)
}

fn cat_out(file: &Path) -> Result<()> {
    let (ours, theirs) = loopback()?;
    let mut cat = Command::new("cat").arg(file).stdout(theirs).spawn()?;
    pour(&mut BufReader::with_capacity(BUFFER_BYTES, ours), &mut std::io::sink())?;
    Ok(cat.wait().map(drop)?)
}

fn upload(connection: &mut Connection, session: &str) -> Result<()> {
    let part =
        |name| format!("--edge\r\ncontent-disposition: form-data; name=\"{name}\"; filename=\"f\"\r\n\r\n");
    let (start, end) =
        (format!("{}{{\"path\": \"large\"}}\r\n{}", part("metadata"), part("file")), "\r\n--edge--\r\n");
    let (route, length) = (format!("{session}/files/upload"), (start.len() + end.len()) as u64 + SIZE);
    let mut socket =
        connection.begin("POST", &route, "multipart/form-data; boundary=edge", length, start.as_bytes())?;
    send_content(socket)?;
    socket.write_all(end.as_bytes())?;
    connection.receive(&mut std::io::sink()).map(drop)
}

fn download(connection: &mut Connection, session: &str) -> Result<()> {
    match connection.discard("GET", &format!("{session}/files/download?path=large"), None)? {
        SIZE => Ok(()),
        other => Err(format!("{other} bytes came").into()),
    }
}

pub fn transfer(bench: &mut Bench) -> Result<()> {
    let (target, plain) = (bench.target(&[])?, bench.directory("plain")?.join("large"));
    let mut connection = target.connect()?;
    let session = connection.create(over(&bench.directory("workspace")?))?;
    let mut rounds = Vec::new();
    let mut round = || {
        let (cat_in, cat_out) = (time(|| cat_in(&plain))?, time(|| cat_out(&plain))?);
        std::fs::remove_file(&plain)?;
        rounds.push([
            cat_in,
            cat_out,
            time(|| upload(&mut connection, &session))?,
            time(|| download(&mut connection, &session))?,
        ]);
        connection.run(&session, "rm large")
    };
    (0..3).try_for_each(|_| round())?;
    let [cat_in, cat_out, up, down] =
        [0, 1, 2, 3].map(|column| Samples::new(rounds.iter().map(|round| round[column]).collect()));
    bench.report.timed("Upload of 1 GiB", &up).against("`cat`", cat_in.p50()).at_most(2.0);
    bench.report.timed("Download of 1 GiB", &down).against("`cat`", cat_out.p50()).at_most(2.0);
    connection.delete(&session)
}
