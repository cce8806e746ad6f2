lockstep_layer(loader
  download.cpp prefetcher.cpp sample_order.cpp
  formats/cifar.cpp formats/class_folders.cpp formats/generated.cpp formats/idx.cpp formats/open.cpp
  image/image_dataset.cpp image/jpeg.cpp image/source.cpp image/transforms.cpp)
target_link_libraries(lockstep_loader PUBLIC lockstep_base
  PRIVATE CURL::libcurl LibArchive::LibArchive turbojpeg::turbojpeg OpenSSL::Crypto ZLIB::ZLIB)
