//! What a reader may want of a part. Each is answered alike from its files and by its server.

use std::path::Path;

use parking_lot::Mutex;
use whimbrel_protocol::{Error as LinkError, Link};

use super::wire::{PIECE_BYTES, PIECE_NODES, Refusal, Request, to_blob};
use crate::{
    Array, Book, Error,
    folder::{Column, Folder, Manifest, PartFiles},
    sampling::{Drawn, MAX_EDGES, Share, ShareDraw, copy_rows},
};

/// The inner error is the server's answer, and the outer one a reason to ask again.
type Answered<T> = Result<Result<T, Error>, LinkError>;

pub(crate) trait Query: Send + Sync {
    type Answer: Send;

    fn read(&self, files: &PartFiles) -> Result<Self::Answer, Error>;

    fn ask(&self, link: &mut Link) -> impl Future<Output = Answered<Self::Answer>> + Send;
}

/// Sends a request, and returns the count that its answer begins with.
async fn request(link: &mut Link, request: Request, fits: impl Fn(usize) -> bool) -> Answered<usize> {
    link.writer.send(&request).await?;
    match link.reader.recv::<Result<usize, Refusal>>().await? {
        Ok(count) if !fits(count) => Err(unfit()),
        answer => Ok(answer.map_err(Error::from)),
    }
}

fn unfit() -> LinkError {
    LinkError::Malformed("a graph server's answer does not fit the request".into())
}

pub(super) struct FetchBook<'a> {
    pub(super) folder: &'a Path,
    pub(super) manifest: &'a Manifest,
}

impl Query for FetchBook<'_> {
    type Answer = Book;

    fn read(&self, _: &PartFiles) -> Result<Book, Error> {
        Book::open(&Folder::open_copy(self.folder, &self.manifest.fingerprint)?)
    }

    async fn ask(&self, link: &mut Link) -> Answered<Book> {
        let nodes = match request(link, Request::Book, |nodes| nodes == self.manifest.nodes()).await? {
            Ok(nodes) => nodes,
            Err(error) => return Ok(Err(error)),
        };
        let (mut ids, mut positions) = (vec![0_i64; nodes], vec![0_u32; nodes]);
        link.reader.read_raw(bytemuck::cast_slice_mut(&mut ids)).await?;
        link.reader.read_raw(bytemuck::cast_slice_mut(&mut positions)).await?;
        Ok(Book::new(self.folder, self.manifest, Column::Owned(ids), Column::Owned(positions)))
    }
}

impl Query for ShareDraw<'_> {
    type Answer = Drawn;

    fn read(&self, files: &PartFiles) -> Result<Drawn, Error> {
        self.draw.within(files, &self.share.positions, &self.share.places)
    }

    async fn ask(&self, link: &mut Link) -> Answered<Drawn> {
        let Share { positions, places } = self.share;
        let asked = Request::Draw { draw: self.draw, positions: to_blob(positions), places: to_blob(places) };
        let mut drawn = match request(link, asked, |edges| edges <= MAX_EDGES).await? {
            Ok(edges) => Drawn::zeroed(self.draw, positions.len(), edges, self.edge_data),
            Err(error) => return Ok(Err(error)),
        };
        let mut counted = 0;
        for first in (0..positions.len()).step_by(PIECE_NODES) {
            let counts = &mut drawn.counts[first..positions.len().min(first + PIECE_NODES)];
            link.reader.read_raw(bytemuck::cast_slice_mut(counts)).await?;
            let end = counted + counts.iter().map(|&count| count as usize).sum::<usize>();
            if end > drawn.sources.len() {
                return Err(unfit());
            }
            for array in drawn.arrays(counted..end) {
                link.reader.read_raw(array).await?;
            }
            counted = end;
        }
        if counted == drawn.sources.len() { Ok(Ok(drawn)) } else { Err(unfit()) }
    }
}

/// Copies one part's share of some node data to its places in an array that all parts fill.
pub(crate) struct FetchRows<'a> {
    pub(crate) table: usize,
    pub(crate) row_bytes: usize,
    pub(crate) share: &'a Share,
    pub(crate) into: &'a Mutex<Array>,
}

impl Query for FetchRows<'_> {
    type Answer = ();

    fn read(&self, files: &PartFiles) -> Result<(), Error> {
        let (rows, places) = (files.rows(&self.share.positions)?, self.share.places.iter());
        let moves = rows.iter().copied().zip(places.map(|&place| place as usize));
        copy_rows(files.node_data[self.table].0.bytes(), &mut self.into.lock(), self.row_bytes, moves);
        Ok(())
    }

    async fn ask(&self, link: &mut Link) -> Answered<()> {
        let Share { positions, places } = self.share;
        let asked = Request::Rows { table: self.table, positions: to_blob(positions) };
        if let Err(error) = request(link, asked, |rows| rows == places.len()).await? {
            return Ok(Err(error));
        }
        let mut piece = Vec::new();
        for places in places.chunks(PIECE_BYTES.div_ceil(self.row_bytes)) {
            piece.resize(places.len() * self.row_bytes, 0);
            link.reader.read_raw(&mut piece).await?;
            let moves = places.iter().map(|&place| place as usize).enumerate();
            copy_rows(&piece, &mut self.into.lock(), self.row_bytes, moves);
        }
        Ok(Ok(()))
    }
}
