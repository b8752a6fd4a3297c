//! `stalltop demo`: the live screen on a built-in server.

use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroU32;
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use super::live;
use super::options::SamplingOptions;
use crate::loadgen::{self, LoadOptions, Plan};
use crate::process::Launch;
use crate::session::{Settings, Target};
use crate::tui::ScreenOptions;

pub const SERVER_SUBCOMMAND: &str = "demo-server";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: LoadOptions,
    #[command(flatten)]
    screen: ScreenOptions,
}

pub fn run(args: Args) -> Result<()> {
    // The socket is bound here and passed to the server, so that the port is known and nobody can take it first.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .context("cannot listen on loopback; bring it up with ip link set lo up")?;
    let address = listener.local_addr()?;
    let urls = loadgen::demo::PATHS.map(|path| format!("http://{address}{path}"));
    let defaults = LoadOptions { connections: NonZeroU32::new(6), ..LoadOptions::default() };
    let load = args.load.overriding(defaults).plan(&urls)?.map(Plan::awaiting_server);
    let launch = Launch {
        program: std::env::current_exe().context("cannot find stalltop's own program; mount /proc")?.into(),
        arguments: vec![SERVER_SUBCOMMAND.into()],
        capture: true,
        input: Some(listener.into()),
        ..Launch::default()
    };
    let settings = Settings { name: Some("shop".into()), ..args.sampling.settings(load) };
    live::show(Target::Launch(launch), settings, &args.screen)
}

/// Runs in the child process that [`run`] launches.
pub fn serve() -> Result<()> {
    let listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr().context("standard input is not a socket; run stalltop demo")?;
    Ok(loadgen::demo::serve(listener)?)
}
