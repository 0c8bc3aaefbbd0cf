use std::{fs, ops::ControlFlow, path::Path};

use whimbrel_graph::{
    Error, FORMAT_VERSION, Graph, Method, PartitionOptions, Stage, load, partition, partition_with_progress,
};

use crate::random_edges;

#[test]
fn parts_balance_whatever_the_graphs_shape() {
    let star = (vec![0; 599], (1..600).collect());
    let clique_and_loners = (0..1600).map(|edge| (edge / 40, edge % 40)).unzip();
    let uneven_islands = (0..600).map(|node| (node, if node < 450 { node / 2 } else { 450 })).unzip();
    for (src, dst) in [star, clique_and_loners, uneven_islands, random_edges(600, 2000), (vec![], vec![])] {
        for (parts, method) in
            [(1, Method::Metis), (3, Method::Metis), (7, Method::Metis), (7, Method::Random)]
        {
            let (folder, graph) = (tempfile::tempdir().unwrap(), Graph::new(&src, &dst).node_count(600));
            let book = partition(&graph, &folder, &PartitionOptions::new(parts).method(method)).unwrap();
            let mut sizes: Vec<_> = (0..parts).map(|part| book.nodes_of(part).len()).collect();
            sizes.sort_unstable();
            assert!(sizes[parts - 1] * 100 <= sizes[0] * 103, "{sizes:?} with {} edges", src.len());
            let cut = src.iter().zip(&dst).filter(|(src, dst)| book.owner(**src) != book.owner(**dst));
            assert_eq!(book.edge_cut(), cut.count() as u64);
        }
    }
}

#[test]
fn a_partition_that_is_stopped_leaves_what_was_there() {
    let (parent, (src, dst)) = (tempfile::tempdir().unwrap(), random_edges(50, 200));
    let (folder, graph) = (parent.path().join("graph"), Graph::new(&src, &dst));
    let stopped = |entries: usize| {
        let options = PartitionOptions::new(3).overwrite(true);
        let outcome = partition_with_progress(&graph, &folder, &options, |stage| {
            assert_eq!(folder.exists(), entries == 1);
            if stage == Stage::Finishing { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert!(matches!(outcome, Err(Error::Stopped)));
        assert_eq!(fs::read_dir(&parent).unwrap().count(), entries);
    };
    stopped(0);
    partition(&graph, &folder, &PartitionOptions::new(2)).unwrap();
    stopped(1);
    assert_eq!(load(&folder, 0).unwrap().book().parts(), 2);
}

/// Never write these folders again: a new version of the format adds one.
#[test]
fn the_folder_of_every_version_still_opens() {
    for version in 1..=FORMAT_VERSION {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/folders/version-{version}"));
        let number = load(&folder, 0).unwrap().book().owner(10).unwrap();
        let part = load(&folder, number).unwrap();
        assert_eq!((part.book().parts(), part.book().edge_cut()), (2, 1));
        assert_eq!(part.book().nodes_of(1 - number), [-5, 40, 7_000_000_000]);
        assert_eq!(part.nodes(), [10, 20, 30]);
        assert_eq!(part.halo_nodes().unwrap(), [40, -5]);
        assert_eq!(part.edges().unwrap(), (vec![30, 40, 10, 20, -5], vec![10, 10, 20, 30, 40]));
        assert_eq!((part.edge_ids(), part.own_edges()), (&[2, 6, 0, 1, 5][..], 4));
        let (x, weight) = (part.node_data("x").unwrap(), part.edge_data("weight").unwrap());
        assert_eq!((x.shape(), x.values()), (vec![3, 2], Some(&[2.0_f32, 3.0, 4.0, 5.0, 6.0, 7.0][..])));
        assert_eq!(weight.values(), Some(&[102_i16, 106, 100, 101][..]));
    }
}
