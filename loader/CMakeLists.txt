lockstep_layer(loader USES base BATCH 12
  SOURCES batch_plan.cpp columns.cpp download.cpp hold_out.cpp indexed_source.cpp mixed_pairs.cpp
    read_options.cpp sample_order.cpp task_mixture.cpp
    formats/arrays.cpp formats/cifar.cpp formats/class_folders.cpp formats/clips.cpp formats/csv.cpp
    formats/decompress.cpp formats/generated.cpp formats/idx.cpp formats/labels.cpp formats/list.cpp
    formats/list_layout.cpp formats/npy.cpp formats/open.cpp formats/shards.cpp formats/splits.cpp
    formats/tar_index.cpp formats/unsorted_images.cpp formats/zip.cpp
    image/bmp.cpp image/cache.cpp image/decode.cpp image/finder.cpp image/framing.cpp image/gif.cpp
    image/image_dataset.cpp image/image_files.cpp image/jpeg.cpp image/orientation.cpp image/pixel_column.cpp
    image/png.cpp image/pnm.cpp image/photometric.cpp image/source.cpp image/tiff.cpp image/webp.cpp
    points/cloud.cpp points/layouts.cpp points/ply.cpp points/shapes.cpp
    python/processes.cpp python/source.cpp
    text/conll.cpp text/corpus.cpp text/files.cpp text/sentences.cpp text/token_file.cpp text/vocabulary.cpp
    text/windows.cpp
  LIBRARIES CURL::libcurl gif::gif JPEG::JPEG LibArchive::LibArchive nlohmann_json::nlohmann_json OpenSSL::Crypto
    PNG::PNG tiff::tiff webp::webp webpdemux::webpdemux ZLIB::ZLIB)
lockstep_compile_alone(loader SOURCES image/operations.cpp image/resize.cpp image/transforms.cpp OPTIONS -O3)
