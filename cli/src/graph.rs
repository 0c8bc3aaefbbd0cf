//! `whimbrel graph partition`: from an edge list or `.npy` files to a partition folder.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use whimbrel_graph::{
    Book, Graph, Method, Npy, PartitionOptions, Rows, partition_with_progress, read_edge_list,
};

use crate::{error::Error, format::Format};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Split a graph into parts that a cluster can serve.
    Partition(Partition),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Partition {
    /// A text file with two ids on each line; a .npy file of pairs; or two .npy files, of sources
    /// and of destinations
    #[arg(required = true, num_args = 1..=2)]
    edges: Vec<PathBuf>,
    /// The folder to write
    folder: PathBuf,
    /// How many parts to make
    #[arg(long)]
    parts: usize,
    /// How many steps against the edges each part reaches beyond its own nodes
    #[arg(long, default_value_t = 1)]
    halo: u32,
    /// "metis" or "random"
    #[arg(long, default_value = "metis")]
    method: Method,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Take each edge both ways. Edge data is repeated to match
    #[arg(long)]
    undirected: bool,
    /// The text file's columns for the source and the destination, counted from 1
    #[arg(long, value_name = "SRC,DST", value_parser = columns)]
    columns: Option<[usize; 2]>,
    /// The ids of all nodes, in the order of the rows of node data
    #[arg(long, value_name = "FILE.npy")]
    nodes: Option<PathBuf>,
    /// An array with one row for each node. It may be repeated
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named)]
    node_data: Vec<(String, PathBuf)>,
    /// An array with one row for each edge. It may be repeated
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = named)]
    edge_data: Vec<(String, PathBuf)>,
    /// Replace the folder if it holds a partition
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    format: Format,
}

fn columns(text: &str) -> Result<[usize; 2], &'static str> {
    let column = |text: &str| text.trim().parse::<usize>().ok()?.checked_sub(1);
    let pair = text.split_once(',').and_then(|(src, dst)| Some([column(src)?, column(dst)?]));
    pair.ok_or("give two numbers from 1 up, as in 1,2")
}

fn named(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text.split_once('=').ok_or("give a name and a file, as in x=features.npy")?;
    Ok((name.into(), path.into()))
}

impl From<whimbrel_graph::Error> for Error {
    fn from(error: whimbrel_graph::Error) -> Self {
        Self::new(error)
    }
}

impl Command {
    pub(crate) fn run(self) -> Result<(), Error> {
        let Self::Partition(args) = self;
        let (book, edges) = args.partition(&Progress::new())?;
        let sizes: Vec<_> = (0..book.parts()).map(|part| book.nodes_of(part).len()).collect();
        let (nodes, cut, folder) = (sizes.iter().sum::<usize>(), book.edge_cut(), args.folder.display());
        let summary = json!({"nodes": nodes, "edges": edges, "edge_cut": cut, "part_nodes": sizes});
        args.format.print(&summary, |_| {
            let (parts, least, most) = (sizes.len(), sizes.iter().min().unwrap_or(&0), sizes.iter().max().unwrap_or(&0));
            format!("{folder}: {nodes} nodes in {parts} parts of {least} to {most}; {cut} of {edges} edges are cut")
        })
    }
}

impl Partition {
    /// Also returns the number of edges.
    fn partition(&self, progress: &Progress) -> Result<(Book, usize), Error> {
        let (node_data, edge_data) = (open_all(&self.node_data)?, open_all(&self.edge_data)?);
        let nodes = self.nodes.as_ref().map(|path| Npy::open(path)?.ids()).transpose()?;
        progress.show("reading the edges");
        let (mut src, mut dst) = self.read_edges()?;
        // Arrays of unequal length are left so, to be refused.
        let doubles = self.undirected && src.len() == dst.len();
        if doubles {
            (src, dst) = ([&src[..], &dst].concat(), [&dst[..], &src].concat());
        }

        let mut graph = Graph::new(&src, &dst);
        if let Some(nodes) = &nodes {
            graph = graph.nodes(nodes);
        }
        for (name, file) in &node_data {
            graph = graph.node_data(*name, file.rows()?);
        }
        for (name, file) in &edge_data {
            graph = graph.edge_data(*name, if doubles { twice(&file.rows()?)? } else { file.rows()? });
        }
        let options = PartitionOptions::new(self.parts).halo(self.halo).method(self.method).seed(self.seed);
        let book =
            partition_with_progress(&graph, &self.folder, &options.overwrite(self.overwrite), |stage| {
                progress.show(&stage.to_string());
                ControlFlow::Continue(())
            })?;
        Ok((book, src.len()))
    }

    fn read_edges(&self) -> Result<(Vec<i64>, Vec<i64>), Error> {
        let is_npy = |path: &Path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy"));
        Ok(match &self.edges[..] {
            [text] if !is_npy(text) => read_edge_list(text, self.columns)?,
            _ if self.columns.is_some() => {
                return Err(Error::new("--columns is only for edges in one text file"));
            }
            [pairs] => Npy::open(pairs)?.edges()?,
            [src, dst] => (Npy::open(src)?.ids()?, Npy::open(dst)?.ids()?),
            _ => return Err(Error::new("give the edges as one file or two, and then the folder")),
        })
    }
}

fn open_all(data: &[(String, PathBuf)]) -> Result<Vec<(&str, Npy)>, Error> {
    let mut opened: Vec<(&str, Npy)> = Vec::new();
    for (name, path) in data {
        if opened.iter().any(|(other, _)| other == name) {
            return Err(Error::hinted(
                format!("two arrays are named {name:?}"),
                "give each a name of its own",
            ));
        }
        opened.push((name, Npy::open(path)?));
    }
    Ok(opened)
}

fn twice(rows: &Rows<'_>) -> Result<Rows<'static>, whimbrel_graph::Error> {
    let mut shape = rows.shape();
    shape[0] *= 2;
    Rows::from_bytes(rows.bytes().repeat(2), rows.dtype(), &shape)
}

/// The stage and the time so far, on standard error: in place on a terminal, and otherwise as lines.
struct Progress(ProgressBar);

impl Progress {
    fn new() -> Self {
        let style =
            ProgressStyle::with_template("{spinner} {elapsed:>4} {msg}").expect("the template is fixed");
        let spinner = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        spinner.enable_steady_tick(Duration::from_millis(100));
        Self(spinner)
    }

    fn show(&self, stage: &str) {
        if self.0.is_hidden() {
            let _ = writeln!(io::stderr(), "{:6.1} s  {stage}", self.0.elapsed().as_secs_f64());
        }
        self.0.set_message(stage.to_owned());
    }
}
