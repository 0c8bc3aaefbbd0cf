//! Prints what ranks write, with each line under its rank's label.

use std::{collections::BTreeMap, io};

use tokio::io::{AsyncWrite, AsyncWriteExt};

/// A line that never ends, such as a progress bar's, is passed on in pieces of this size.
const MAX_LINE_BYTES: usize = 64 << 10;

/// One of the command's two streams.
pub(super) struct Labelled<W> {
    out: W,
    labelled: bool,
    /// By rank. They are held back so that no line holds the words of two ranks.
    unfinished: BTreeMap<u32, Vec<u8>>,
}

impl<W: AsyncWrite + Unpin> Labelled<W> {
    pub(super) fn new(out: W, labelled: bool) -> Self {
        Self { out, labelled, unfinished: BTreeMap::new() }
    }

    pub(super) async fn write(&mut self, rank: u32, bytes: &[u8]) -> io::Result<()> {
        if !self.labelled {
            return self.print(bytes).await;
        }
        let (line, mut text) = (self.unfinished.entry(rank).or_default(), Vec::new());
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            // A lone carriage return redraws a progress bar, which each rank does on a line of its own.
            if line.ends_with(b"\r") && piece != b"\n" {
                end_line(rank, line, &mut text);
            }
            line.extend(piece);
            if line.ends_with(b"\n") || line.len() >= MAX_LINE_BYTES {
                end_line(rank, line, &mut text);
            }
        }
        self.print(&text).await
    }

    /// Prints the lines that were never ended.
    pub(super) async fn finish(&mut self) -> io::Result<()> {
        let mut text = Vec::new();
        self.unfinished.iter_mut().for_each(|(rank, line)| end_line(*rank, line, &mut text));
        self.print(&text).await
    }

    async fn print(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(bytes).await?;
        self.out.flush().await
    }
}

fn end_line(rank: u32, line: &mut Vec<u8>, text: &mut Vec<u8>) {
    if !matches!(&line[..], b"" | b"\r") {
        let words = line.strip_suffix(b"\n").unwrap_or(line);
        text.extend(
            [format!("[rank {rank}] ").as_bytes(), words.strip_suffix(b"\r").unwrap_or(words), b"\n"]
                .concat(),
        );
    }
    line.clear();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_line_has_one_rank_however_its_pieces_arrive() {
        let mut stream = Labelled::new(Vec::new(), true);
        for (rank, piece) in [(0, "a"), (1, "x\n\ny\r"), (0, "b\nc"), (1, "\n\r1%\r2%"), (1, "\n")] {
            stream.write(rank, piece.as_bytes()).await.unwrap();
        }
        stream.finish().await.unwrap();
        let expected =
            "[rank 1] x\n[rank 1] \n[rank 0] ab\n[rank 1] y\n[rank 1] 1%\n[rank 1] 2%\n[rank 0] c\n";
        assert_eq!(String::from_utf8(stream.out).unwrap(), expected);
    }
}
