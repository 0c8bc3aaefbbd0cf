use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use whimbrel_graph::read_edge_list;

fn read(text: impl AsRef<[u8]>, columns: Option<[usize; 2]>) -> Result<(Vec<i64>, Vec<i64>), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    read_edge_list(&file, columns).map_err(|error| error.to_string())
}

#[test]
fn every_usual_spelling_gives_the_same_edges() {
    let expected = Ok((vec![1, 30], vec![20, -4]));
    for text in [
        "1\t20\n30\t-4\n",
        "1,20\r\n30,-4",
        "1 20\r30 -4\r",
        "1;20;;\n;;;\n30;-4;;\n",
        "  1   20 \n\n\t30\t\t-4\n",
        "1, 20\n30,\t-4\n",
        "\u{feff}1,20\n30,-4\n",
        "\u{feff}a,b\n\"1\",\"20\"\n\"30\",\"-4\"\n",
        "# FromNodeId\tToNodeId\n% 2 edges\n1\t20 # cites, twice\n// more\n30\t-4\n",
        "cited paper\tciting paper\n1\t20\n30\t-4\n",
        "Citations,\n,\nsep=,\nto_node_id,from_node_id\n20,1\n-4,30\n",
        "1 20 {}\n30 -4 {'weight': 2, 'kind': 'cites'}\n",
        "target,source\n20,1\n-4,30\n",
        ",src_id,note,dst_id\n0,1,\"a, b\",20\n1,30,,-4\n",
        "1.0 20.00\n3.000000000000000000e+01 -4.000000000000000000e+00\n",
    ] {
        assert_eq!(read(text, None), expected, "{text:?}");
    }
    let wide: Vec<u8> = "\u{feff}1\t20\r\n30\t-4\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(wide, None), expected);
    assert_eq!(read("1 20 0.5\n30 -4 2\n", Some([0, 1])), expected);
    assert_eq!(read(",0,1\n0,1,20\n1,30,-4\n", Some([1, 2])), expected);
    assert_eq!(read("cites 1 20\ncites 30 -4\n", Some([1, 2])), expected);
    assert_eq!(read("9223372036854775807 0\n", None), Ok((vec![i64::MAX], vec![0])));
}

#[test]
fn a_gzipped_file_is_read_whole_or_refused() {
    let zip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let joined = [zip("# edges\n1 20\n"), zip("30 -4\n")].concat();
    assert_eq!(read(&joined, None), Ok((vec![1, 30], vec![20, -4])));
    assert!(read(&joined[..joined.len() - 10], None).unwrap_err().starts_with("cannot use"));
}

#[test]
fn what_is_doubtful_is_refused_with_its_line() {
    for (text, line, cause) in [
        ("1 2 0.5\n", 1, "--columns"),
        ("1 2\n3 4 5\n", 2, "3 columns"),
        ("1,2\n3\n", 2, "no column 2"),
        ("1,2\n#N/A,4\n", 2, "\"#N/A\" is no node id"),
        ("#REF!\t#REF!\n1\t2\n", 1, "has 1 column,"),
        ("#REF!,#REF!\n1,2\n", 1, "\"#REF!\" is no node id"),
        ("1,x\n3,4\n", 1, "\"x\" is no node id"),
        (",2\n3,4\n", 1, "\"\" is no node id"),
        ("\t2\n3\t4\n", 1, "not 2"),
        ("ann,bob\ncy,di\n1,2\n", 2, "\"cy\" is no node id"),
        ("# title\r\n1,2.5\r\n", 2, "\"2.5\" is no node id"),
        ("1.000;2\n", 1, "\"1.000\" is no node id"),
        ("1,234\t5\n", 1, "\"1,234\" is no node id"),
        ("1.23457E+11,2\n", 1, "\"1.23457E+11\" is no node id"),
        ("9223372036854775808 2\n", 1, "is no node id"),
    ] {
        let error = read(text, None).expect_err(text);
        assert!(error.starts_with(&format!("line {line} of ")) && error.contains(cause), "{text:?}: {error}");
    }
    assert!(read("src,dst\n", None).unwrap_err().contains("has no edges"));
}
